"""The whole answer of ``fixkit plan``, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pluggy

from fixkit.commands.plan.estimate import Estimate, Estimator
from fixkit.commands.plan.remedies import Remedy, find_remedies
from fixkit.commands.plan.setup import Fixes, Setup

FORMAT_VERSION = 1
_UNCHUNKED = "At this size the logits are not chunked. A small loss.chunk_tokens would force it."


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A setup's memory without fixkit and with it, and what to change if it does not fit."""

    setup: Setup
    parameters: int
    trainable: int
    stock: Estimate
    fixed: Estimate
    remedies: list[Remedy]
    assumptions: list[str]

    def fits(self, estimate: Estimate) -> bool:
        """Whether one device holds it."""
        return estimate.total <= self.setup.memory

    def to_json(self) -> str:
        """Return the answer as JSON text. Every size is in bytes, on one device."""

        def side(estimate: Estimate) -> dict[str, Any]:
            fields = dataclasses.asdict(estimate)
            return {**fields, "total": estimate.total, "fits": self.fits(estimate)}

        setup = {key: value for key, value in vars(self.setup).items() if key != "fixes"}
        data = {
            "format_version": FORMAT_VERSION,
            "setup": setup,
            "parameters": self.parameters,
            "trainable_parameters": self.trainable,
            "without_fixkit": side(self.stock),
            "with_fixkit": side(self.fixed),
            "fits": self.fits(self.fixed),
            "ways_out": [dataclasses.asdict(remedy) for remedy in self.remedies],
            "assumptions": self.assumptions,
        }
        return json.dumps(data, indent=2)


def answer(plugins: pluggy.PluginManager, setup: Setup) -> Answer:
    """Plan ``setup``."""
    estimator = Estimator(plugins)
    fixed = estimator.estimate(setup)
    model = estimator.model(setup)
    stock = estimator.estimate(dataclasses.replace(setup, fixes=Fixes()))
    assumptions = list(_assumptions(setup, getattr(model, "config", None)))
    if setup.fixes.chunked and fixed.logits == stock.logits:
        assumptions.insert(0, _UNCHUNKED)
    return Answer(
        setup=setup,
        parameters=sum(p.numel() for p in model.parameters()),
        trainable=sum(p.numel() for p in model.parameters() if p.requires_grad),
        stock=stock,
        fixed=fixed,
        remedies=find_remedies(estimator, setup) if fixed.total > setup.memory else [],
        assumptions=assumptions,
    )


def _assumptions(setup: Setup, config: Any) -> Iterator[str]:
    if getattr(config, "quantization_config", None):
        yield "The checkpoint is quantised. This counts its weights unquantised, so it is too high."
    if 0 < (positions := getattr(config, "max_position_embeddings", None) or 0) < setup.length:
        yield f"The model's config has only {positions:,} positions, which is less than --length."
    if setup.shards > 1:
        yield (
            "FSDP shards weights, gradients and optimizer state, with each block as a unit, and "
            "reduces the gradients of every microbatch."
        )
    elif setup.devices > 1:
        yield "DDP: each device holds the whole model, and buckets as large as the gradients."
    if setup.precision.endswith("mixed"):
        half = setup.precision[:4]
        yield f"The weights are fp32. For a model that is loaded in {half}, use {half}-true."
    if setup.precision == "fp16-true" and setup.lora is None:
        yield "Trainable fp16 weights crash or give NaN, so fixkit keeps them in fp32."
    if setup.lora:
        yield "LoRA adapts every linear layer but the head, in fp32."
    if setup.teacher:
        yield "Each device holds the whole teacher, unquantised, and the loss adds a KL divergence."
    if setup.device == "cuda":
        yield (
            "Traced on a CPU, with CUDA's attention, dropout and optimizer kernels modelled. The "
            "reserve is an allowance for the CUDA context and fragmentation."
        )
    else:
        yield "The reserve is an allowance for the process itself and for fragmentation."
