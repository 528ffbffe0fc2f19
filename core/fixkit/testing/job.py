"""What a check asks of a framework, and what it gets back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from fixkit.testing import samples
from fixkit.testing.samples import Loss, Row

CHUNKED = {"loss": {"chunk_tokens": 8}, "report": False}


@dataclass
class Job:
    """One training run: samples in their order, a constant learning rate, no weight decay.

    Attributes:
        config: fixkit's config. None asks for the framework without fixkit.
        rows: The samples. Each has input_ids, attention_mask and labels: a masked prompt, then an
            answer that ends in EOS. The update that reaches their end is short; the next starts
            over.
        collate_fn: The loader's collator.
        batch_size: Samples in a microbatch, on each rank. Rank r of W takes every W-th microbatch
            from the r-th, or every W-th sample: no check depends on which.
        accumulate: Microbatches in an update.
        steps: Updates in all, counting those before a checkpoint.
        clip: A limit for the norm of the gradients.
        scaler: Whether a gradient scaler is on. A CPU needs a shim for it.
        loss: ``loss(model, batch)``, for ``OpenSuite``. None is the model's own, the usual way.
        held: What the optimizer is built from, for ``OpenSuite``. None is the model's parameters.
        applications: How many times fixkit is applied.
        save_to: A folder for a checkpoint after the last step.
        resume_from: The ``Outcome.checkpoint`` of another job.
        sharding: On two ranks, "ddp" or "fsdp". Under "fsdp", checkpoints are sharded.
    """

    config: Any = None
    model: Any = field(default_factory=samples.llama)
    tokenizer: Any = field(default_factory=samples.tokenizer)
    rows: list[Row] = field(default_factory=samples.rows)
    collate_fn: Callable[[Any], Any] = samples.stack
    batch_size: int = 4
    accumulate: int = 1
    steps: int = 4
    optimizer: str = "sgd"
    lr: float = 0.5
    eps: float = 1e-4  # With Adam's default, rounding in gradients near zero is blown up.
    clip: float | None = None
    scaler: bool = False
    loss: Loss | None = None
    held: list[torch.nn.Parameter] | None = None
    applications: int = 1
    save_to: str | None = None
    resume_from: Any = None
    sharding: str = "none"

    def make_optimizer(self, parameters: Iterable[torch.nn.Parameter]) -> torch.optim.Optimizer:
        parameters = list(parameters if self.held is None else self.held)
        if self.optimizer == "sgd":
            return torch.optim.SGD(parameters, self.lr)
        return torch.optim.AdamW(parameters, self.lr, eps=self.eps, weight_decay=0)


@dataclass
class Outcome:
    """A finished run.

    Attributes:
        losses: The loss that the framework gave for each update. Checks read it only where there
            is one microbatch an update.
        weights: The whole state dict, under the names that ``job.model`` has.
        report: fixkit's report, if it was on.
        checkpoint: The file or folder that was saved, if any.
    """

    losses: list[float]
    weights: dict[str, torch.Tensor]
    report: Any = None
    checkpoint: Any = None

    def statuses(self, fix: str) -> set[str]:
        return {finding.status for finding in self.report.findings if finding.fix == fix}

    def topics(self, fix: str, status: str) -> set[str]:
        return {f.topic for f in self.report.findings if (f.fix, f.status) == (fix, status)}

    def messages(self, status: str) -> str:
        return " ".join(f.message for f in self.report.findings if f.status == status)


Train = Callable[[Job], Outcome]


def assert_same_weights(one: Outcome, other: Outcome) -> None:
    torch.testing.assert_close(one.weights, other.weights, rtol=1e-4, atol=1e-5)


def assert_same_run(one: Outcome, other: Outcome) -> None:
    torch.testing.assert_close(one.losses, other.losses, rtol=1e-4, atol=1e-5)
    assert_same_weights(one, other)


def differ(one: Outcome, other: Outcome) -> bool:
    """Whether two runs end far further apart than rounding explains."""
    return any((one.weights[k] - other.weights[k]).abs().max() > 1e-3 for k in one.weights)
