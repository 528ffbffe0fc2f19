"""What fixkit costs where it has nothing to do: a process's start, and a tiny model's step.

    python benchmarks/overhead.py [--only startup|trainer|lightning]

The two sides of each ratio are timed in turn, in one run, and the medians count.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

import fixkit

QUIET = {"report": False}
ROUNDS, FIRST_STEPS, TIMED_STEPS = 10, 30, 100
STEPS = FIRST_STEPS + TIMED_STEPS

# Runs under `fixkit run`, and starts children with its environment and with the original one.
STARTS = """
import os, statistics, subprocess, sys, time
plain = {**os.environ, "PYTHONPATH": sys.argv[1]}
def start(env):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
    return time.perf_counter() - began
print(*map(statistics.median, zip(*[(start(plain), start(None)) for _ in range(50)])))
"""


def show(what: str, without: float, fixed: float) -> None:
    print(
        f"{what}: {fixed / without:.2f}x, {fixed * 1000:.2f} ms against "
        f"{without * 1000:.2f} ms without fixkit."
    )


def startup() -> None:
    command = [sys.executable, "-c", STARTS, os.environ.get("PYTHONPATH", "")]
    result = subprocess.run(
        [sys.executable, "-m", "fixkit", "run", *command], capture_output=True, check=True
    )
    show("The start of a Python that imports no framework", *map(float, result.stdout.split()))


def model_and_samples() -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]]]:
    """A Llama of two layers, and batches of 4 x 32 tokens."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 256, (4 * STEPS, 32))]
    return transformers.LlamaForCausalLM(config), samples


def compare_steps(what: str, train: Callable[[bool, Callable[[], None]], None]) -> None:
    """``train`` takes whether to use fixkit, and a function to call after each step.

    A machine's speed drifts by more than fixkit costs. So the two runs take turns step by step.
    """
    times: dict[bool, list[float]] = {False: [], True: []}

    def run(fixed: bool, turns: dict[bool, threading.Semaphore]) -> None:
        steps, began = 0, 0.0

        def tick() -> None:
            nonlocal steps, began
            if (steps := steps + 1) > FIRST_STEPS:
                times[fixed].append(time.perf_counter() - began)
            turns[not fixed].release()
            turns[fixed].acquire()
            began = time.perf_counter()

        turns[fixed].acquire()
        try:
            train(fixed, tick)
        finally:
            turns[not fixed].release(STEPS + 1)

    for round_ in range(ROUNDS):
        turns = {fixed: threading.Semaphore(int(fixed == round_ % 2)) for fixed in times}
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, times, [turns] * 2))
    show(what, *map(statistics.median, times.values()))


def trainer() -> None:
    def train(fixed: bool, tick: Callable[[], None]) -> None:
        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *args: object, **kwargs: object) -> None:
                tick()

        model, samples = model_and_samples()
        settings = transformers.TrainingArguments(
            "output",
            per_device_train_batch_size=4,
            max_steps=STEPS,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        made = transformers.Trainer(model, settings, train_dataset=samples)
        made.callback_handler.callbacks[1:] = [Clock()]  # No progress bar.
        if fixed:
            fixkit.apply(made, QUIET)
        made.train()

    compare_steps("A step of HF Trainer", train)


class Module(L.LightningModule):
    def __init__(self, model: torch.nn.Module, tick: Callable[[], None]) -> None:
        super().__init__()
        self.model, self.tick = model, tick

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def on_train_batch_end(self, *args: object) -> None:
        self.tick()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5)


def lightning() -> None:
    def train(fixed: bool, tick: Callable[[], None]) -> None:
        model, samples = model_and_samples()
        made = L.Trainer(accelerator="cpu", max_steps=STEPS, barebones=True)
        if fixed:
            fixkit.apply(made, QUIET)
        made.fit(Module(model, tick), DataLoader(samples, 4))

    logging.disable(logging.INFO)
    compare_steps("A step of Lightning", train)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (startup, trainer, lightning)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=cases)
    only = parser.parse_args().only
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ".git").touch()  # With a config file, Lightning would turn fixkit on itself.
        os.chdir(folder)
        for name, case in cases.items():
            if only in (None, name):
                case()
