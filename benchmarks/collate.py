"""Measures collation against DataCollatorForSeq2Seq, and packing against padding to the longest.

    python benchmarks/collate.py [plain] [packing]

Samples have 32 to 512 tokens, drawn evenly. The contenders take turns on the same batches, on one
thread, and CPU time is counted, so that other work on the machine matters little.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import fixkit

Samples = list[dict[str, list[int]]]


def batches(count: int, size: int) -> list[Samples]:
    rng = random.Random(0)

    def sample() -> dict[str, list[int]]:
        ids = rng.choices(range(100, 30_000), k=rng.randint(32, 512))
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": list(ids)}

    return [[sample() for _ in range(size)] for _ in range(count)]


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def plain(options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    fixkit.normalize_tokenizer(tokenizer)
    baseline, ours = DataCollatorForSeq2Seq(tokenizer), fixkit.Collator(tokenizer)
    print("Batch size | DataCollatorForSeq2Seq | Collator | Ratio")
    for size in (1, 8, 64):
        data = batches(200, size)
        torch.testing.assert_close(ours(data[0]), dict(baseline(data[0])))
        times = [
            [cpu_seconds(partial(each, samples)) for each in (baseline, ours)] for samples in data
        ]
        theirs, own = (statistics.median(column) for column in zip(*times, strict=True))
        print(f"{size} | {theirs * 1e3:.3f} ms | {own * 1e3:.3f} ms | {theirs / own:.2f}x")


def packing(options: argparse.Namespace) -> None:
    def load() -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(options.model).float().train()

    def step(model: torch.nn.Module, collate: fixkit.Collator, samples: Samples) -> None:
        model(**collate(samples)).loss.backward()
        model.zero_grad()

    baseline, fixed, inside = load(), load(), load()
    fixkit.apply(fixed, {"report": False})
    session = fixkit.Session({"collate": {"pack": True}, "health": False, "report": False})
    run = session.describe(inside, training=True)
    session.fix(run)
    session.watch_steps(run)
    padded = fixkit.Collator()
    contenders = {
        "Padded": partial(step, baseline, padded),
        "Collator(pack=True)": partial(step, baseline, fixkit.Collator(model=baseline, pack=True)),
        "Padded, with the loss fix": partial(step, fixed, padded),
        "collate.pack, with the loss fix": partial(step, inside, padded),
    }
    data = batches(options.batches, options.batch_size)
    for work in contenders.values():
        work([{key: values[:40] for key, values in data[0][0].items()}])
    times = [
        [cpu_seconds(partial(work, samples)) for work in contenders.values()] for samples in data
    ]
    totals = [sum(column) for column in zip(*times, strict=True)]
    real = sum(len(sample["input_ids"]) for samples in data for sample in samples)
    print(f"{options.model}, {options.batches} batches of {options.batch_size}, {real:,} tokens")
    print("Forward and backward | Real tokens a second | Against the padded line above")
    for number, (name, total) in enumerate(zip(contenders, totals, strict=True)):
        gain = f"{totals[number - 1] / total:.2f}x" if number % 2 else ""
        print(f"{name} | {real / total:,.0f} | {gain}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="plain, packing, or by default both")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.parts or ("plain", "packing"):
        {"plain": plain, "packing": packing}[part](arguments)
