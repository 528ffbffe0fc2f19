"""The estimate of ``fixkit plan`` against the measured peak, and what a plan itself costs.

    python benchmarks/plan.py [--only accuracy|cost] [--device cpu|cuda]

Each measurement loads a real model in a process of its own and trains it for two steps. The plan's
"peak at once" is compared with the peak of torch's allocator, and its total with that of the whole
process: the resident set on a CPU, the card's used memory on a GPU. Sizes are in MiB.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

MIB = 1 << 20
CASES = [
    {"model": "distilbert/distilgpt2", "batch": 4, "length": 256},
    {"model": "EleutherAI/pythia-70m", "batch": 4, "length": 512, "checkpointing": True},
    {"model": "HuggingFaceTB/SmolLM2-135M", "batch": 2, "length": 256, "lora": 16},
]
MISTRAL_7B = {
    "model_type": "mistral",
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def compare(case: dict, device: str, fixed: bool) -> list[tuple[int, int]]:
    """Return the estimate and the measurement in bytes: of the tensors, then of the process."""
    import torch
    from measure import peak_above_rest
    from transformers import AutoModelForCausalLM, logging

    import fixkit
    from fixkit.commands.plan.estimate import Estimator
    from fixkit.commands.plan.options import Fixes, Setup
    from fixkit.plugins import load_plugins

    warnings.simplefilter("ignore", FutureWarning)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    setup = Setup(**case, precision="fp32", device=device, fixes=Fixes(chunked=fixed))
    estimate = Estimator(load_plugins()).estimate(setup)

    def train(profiled: bool = False) -> None:
        model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32)
        for parameter in model.parameters() if profiled else ():
            parameter.data = parameter.data.clone()  # The allocator does not see a mapped file.
        model.config.use_cache = False
        if setup.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if setup.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=setup.lora, target_modules="all-linear"))
        model.to(device).train()
        if fixed:
            fixkit.apply(model, {"report": False})
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
        ids = torch.randint(model.config.vocab_size, (setup.batch, setup.length), device=device)
        mask = torch.ones_like(ids)
        mask[-1, -1] = 0  # A padded batch.
        # To the allocator's record, all that matters of the first step is the optimizer's state.
        for stop in (8 if profiled else None, None):
            batch = ids[:, :stop].contiguous()
            model(input_ids=batch, attention_mask=mask[:, :stop], labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    if device == "cuda":
        torch.cuda.empty_cache()
        tensors = peak_above_rest(train, device)
        free, size = torch.cuda.mem_get_info()  # torch has given nothing back yet.
        return [(estimate.peak, tensors), (estimate.total, size - free)]
    peak_above_rest(train)
    resident = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    # In a second run, since the profiler takes memory too.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        train(profiled=True)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    tensors = max(itertools.accumulate(event.nbytes() for event in events))
    return [(estimate.peak, tensors), (estimate.total, int(resident) * 1024)]


def accuracy(device: str) -> None:
    print("| Model | Run | fixkit | Peak | Allocator | Error | Total | Process | Error |")
    print("|---" * 9 + "|")
    for case in CASES:
        run = f"{case['batch']} x {case['length']}"
        run += ", checkpointing" * ("checkpointing" in case) + ", LoRA" * ("lora" in case)
        for fixed in (False, True):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pairs = pool.apply(compare, (case, device, fixed))
            cells = [case["model"].split("/")[1], run, "with" if fixed else "without"]
            for ours, real in pairs:
                cells += [f"{ours / MIB:,.0f}", f"{real / MIB:,.0f}", f"{ours / real - 1:+.1%}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def cost(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MISTRAL_7B))
        commands = {
            "fixkit --help": ["--help"],
            "A 7B plan that fits": ["plan", folder, "--precision", "bf16-true"],
            "A 7B plan that searches for suggestions": ["plan", folder],
        }
        for name, arguments in commands.items():
            start = time.perf_counter()
            command = [sys.executable, "-m", "fixkit", *arguments]
            _, status, used = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
            print(
                f"{name}: {time.perf_counter() - start:.2f} s "
                f"({used.ru_utime + used.ru_stime:.2f} s of CPU), {used.ru_maxrss / 1024:,.0f} MiB."
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, cost)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    for name, part in parts.items():
        if options.only in (None, name):
            part(options.device)
