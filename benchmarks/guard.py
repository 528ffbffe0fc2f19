"""Measures what the guard adds to a collator on batches that stack.

    python benchmarks/guard.py

The collator with and without the guard take turns on the same batch, on one thread, after the first
few batches. CPU time is counted, and the median of the rounds' ratios is shown.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader, default_collate

import fixkit
from fixkit.testing import samples

BATCH_SIZE, ROUNDS = 8, 41
Collate = Callable[[Any], Any]


def stack_ids(batch: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    ids = torch.stack([sample["input_ids"] for sample in batch])
    return {"input_ids": ids, "labels": ids}


def cases(tokenizer: Any) -> Iterator[tuple[str, Collate, Any]]:
    ids = [2 + at % 200 for at in range(512)]
    lists = {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}
    tensors = {key: torch.tensor(value) for key, value in lists.items()}
    yield "DataCollatorForSeq2Seq", transformers.DataCollatorForSeq2Seq(tokenizer), lists
    yield "default_data_collator", transformers.default_data_collator, lists
    yield "default_collate, tensors", default_collate, tensors
    yield "default_collate, images", default_collate, (torch.zeros(3, 224, 224), 1)
    yield "One torch.stack", stack_ids, tensors
    unread = {"graph": [[at, [at, at]] for at in range(50_000)], "text": "x" * 10**6}
    yield "One torch.stack, beside large unread fields", stack_ids, {**tensors, **unread}


def seconds_a_call(collate: Collate, batch: list[Any], calls: int) -> float:
    start = time.process_time()
    for _ in range(calls):
        collate(batch)
    return (time.process_time() - start) / calls


def main() -> None:
    torch.set_num_threads(1)
    session, tokenizer = fixkit.Session({"report": False}), samples.tokenizer()
    run = session.describe(samples.llama(), tokenizer=tokenizer, training=True, own_loss=True)
    print("Collator | Alone | Added | Ratio")
    for name, collate, sample in cases(tokenizer):
        batch = [sample] * BATCH_SIZE
        loader: DataLoader[Any] = DataLoader(batch, BATCH_SIZE, collate_fn=collate)  # type: ignore[arg-type]
        session.wrap_loader(run, loader, training=True)
        seconds_a_call(loader.collate_fn, batch, 8)
        calls = max(2, int(0.01 / seconds_a_call(collate, batch, 4)))
        rounds = [
            [seconds_a_call(each, batch, calls) for each in (collate, loader.collate_fn)]
            for _ in range(ROUNDS)
        ]
        alone = statistics.median(own for own, _ in rounds)
        ratio = statistics.median(guarded / own for own, guarded in rounds)
        print(f"{name} | {alone * 1e6:,.0f} µs | {alone * (ratio - 1) * 1e6:.1f} µs | {ratio:.2f}x")


if __name__ == "__main__":
    main()
