"""Whole steps with and without fixkit, and how the loss scales with the tokens.

    python benchmarks/steps.py [--only scaling|distilgpt2|healthy]

The two sides of each ratio are timed in turn in one process; the best of each counts.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable

import torch
from loss import Inputs, our_cross_entropy, small_fp32
from measure import MIB, peak_above_rest, seconds
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import fixkit

QUIET = {"report": False}


def best_times(works: list[Callable[[], object]], rounds: int) -> list[float]:
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def scaling() -> None:
    def step(x: Inputs) -> None:
        our_cross_entropy(None, x).backward()
        x.hidden.grad = x.head.weight.grad = None

    inputs = [Inputs.make(small_fp32("", tokens=tokens), "cpu") for tokens in (2048, 20_480)]
    times = best_times([lambda x=x: step(x) for x in inputs], rounds=2)
    peaks = [peak_above_rest(lambda x=x: step(x)) for x in inputs]
    extra = [
        (peak - x.hidden.nbytes - x.head.weight.nbytes) / MIB
        for peak, x in zip(peaks, inputs, strict=True)
    ]
    print(
        f"Ten times the tokens: {times[1] / times[0]:.1f}x the time, "
        f"{extra[1]:.0f} MiB against {extra[0]:.0f} MiB."
    )


def distilgpt2() -> None:
    """Forward, backward and AdamW on 4 x 512 tokens, half of them ignored."""
    unpatched = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    fixed = copy.deepcopy(unpatched)
    fixkit.apply(fixed, QUIET)
    ids = torch.randint(unpatched.config.vocab_size, (4, 512))
    labels = ids.masked_fill(torch.arange(512) < 256, -100)

    def stepper(model: torch.nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> None:
            model(input_ids=ids, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    steps = [stepper(unpatched), stepper(fixed)]
    times = best_times(steps, rounds=5)
    peaks = [peak_above_rest(step) / MIB for step in steps]
    print(
        f"A distilgpt2 step: {times[0] / times[1]:.2f}x as fast as without fixkit, "
        f"peak memory +{peaks[1]:,.0f} MiB against +{peaks[0]:,.0f} MiB."
    )


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.ticks.append(time.perf_counter())


def healthy() -> None:
    """Trainer steps on 2 x 32 tokens, collation included, where no fix has anything to do."""
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (64, 32))]

    def best_step(fixed: bool) -> float:
        clock = Clock()
        with tempfile.TemporaryDirectory() as folder:
            settings = TrainingArguments(
                folder, per_device_train_batch_size=2, max_steps=8, save_strategy="no", use_cpu=True
            )
            trainer = Trainer(copy.deepcopy(model), settings, train_dataset=samples)
            trainer.callback_handler.callbacks[1:] = [clock]  # No progress bar.
            report = fixkit.apply(trainer, QUIET) if fixed else None
            trainer.train()
        assert report is None or {finding.status for finding in report.findings} == {"not_needed"}
        return min(b - a for a, b in zip(clock.ticks, clock.ticks[1:], strict=False))

    times = [(best_step(False), best_step(True)) for _ in range(6)]
    unpatched, fixed = (min(column) for column in zip(*times, strict=True))
    print(f"A step with nothing to fix: {fixed / unpatched:.3f}x the time without fixkit.")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (scaling, distilgpt2, healthy)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=cases)
    only = parser.parse_args().only
    torch.set_num_threads(2)
    for name, case in cases.items():
        if only in (None, name):
            case()
