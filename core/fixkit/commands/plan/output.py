"""The result of ``fixkit plan``, as JSON and as a table."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pluggy

from fixkit.commands.page import Page
from fixkit.commands.plan.estimate import Estimate, Estimator
from fixkit.commands.plan.options import GIB, Fixes, Setup
from fixkit.commands.plan.suggestions import Suggestion, find_suggestions

FORMAT_VERSION = 1
_UNCHUNKED = "At this size the logits are not chunked. A small loss.chunk_tokens would force it."
_PARTS = ("weights", "gradients", "optimizer_state", "activations", "logits", "workspace")
_SUMS = {"peak": "peak at once", "reserve": "reserve", "total": "total"}
_LABEL, _NUMBER = 16, 11
_CLOSE_TO_LIMIT = 0.9


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A setup's memory without fixkit and with it, and what to change if it does not fit."""

    setup: Setup
    parameters: int
    trainable: int
    without_fixkit: Estimate
    with_fixkit: Estimate
    suggestions: list[Suggestion]
    assumptions: list[str]

    def fits(self, estimate: Estimate) -> bool:
        """Whether one device holds it."""
        return estimate.total <= self.setup.memory

    def to_json(self) -> str:
        """Return the plan as JSON text. Every size is in bytes, on one device."""

        def side(estimate: Estimate) -> dict[str, Any]:
            fields = dataclasses.asdict(estimate)
            return {**fields, "total": estimate.total, "fits": self.fits(estimate)}

        setup = {key: value for key, value in vars(self.setup).items() if key != "fixes"}
        data = {
            "format_version": FORMAT_VERSION,
            "setup": setup,
            "parameters": self.parameters,
            "trainable_parameters": self.trainable,
            "without_fixkit": side(self.without_fixkit),
            "with_fixkit": side(self.with_fixkit),
            "fits": self.fits(self.with_fixkit),
            "ways_out": [dataclasses.asdict(suggestion) for suggestion in self.suggestions],
            "assumptions": self.assumptions,
        }
        return json.dumps(data, indent=2)


def make_plan(plugins: pluggy.PluginManager, setup: Setup) -> Plan:
    """Estimate ``setup`` with and without fixkit, and search for changes if it does not fit."""
    estimator = Estimator(plugins)
    with_fixkit = estimator.estimate(setup)
    model = estimator.model(setup)
    without_fixkit = estimator.estimate(dataclasses.replace(setup, fixes=Fixes()))
    assumptions = list(_assumptions(setup, getattr(model, "config", None)))
    if setup.fixes.chunked and with_fixkit.logits == without_fixkit.logits:
        assumptions.insert(0, _UNCHUNKED)
    return Plan(
        setup=setup,
        parameters=sum(p.numel() for p in model.parameters()),
        trainable=sum(p.numel() for p in model.parameters() if p.requires_grad),
        without_fixkit=without_fixkit,
        with_fixkit=with_fixkit,
        suggestions=find_suggestions(estimator, setup) if with_fixkit.total > setup.memory else [],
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


def format_size(count: float) -> str:
    """Return GiB or whole MiB. ``format_bytes`` would give more digits than an estimate has."""
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.0f} MiB"


def print_plan(plan: Plan) -> None:
    """Print the setup, the table, whether it fits, the suggestions and the assumptions."""
    page, setup = Page(), plan.setup
    counts = f"{plan.parameters:,} parameters, {plan.trainable:,} trainable"
    page.paragraph(f"{setup.model}: {counts}", "bold")
    page.paragraph(", ".join(_describe_setup(plan)))
    page.line()
    _print_table(page, plan)
    page.line()
    _print_conclusion(page, plan)
    page.line()
    for assumption in plan.assumptions:
        page.paragraph(assumption, "dim", label="- ")


def _describe_setup(plan: Plan) -> list[str]:
    setup = plan.setup
    spread = f" under {setup.sharding.upper()}" if setup.devices > 1 else ""
    words = [
        f"batch {setup.batch:,} x {setup.length:,} tokens",
        f"{setup.accumulation:,} accumulated" if setup.accumulation > 1 else "",
        setup.precision,
        setup.optimizer,
        f"LoRA of rank {setup.lora}" if setup.lora else "",
        "checkpointing" if setup.checkpointing else "",
        f"teacher {setup.teacher}" if setup.teacher else "",
        *(
            f"precision.{key}: {value}"
            for key in ("bf16_updates", "optimizer_state")
            if (value := getattr(setup.fixes, key)) != "keep"
        ),
        f"{setup.devices} x {format_size(setup.memory)} {setup.device}{spread}",
    ]
    return list(filter(None, words))


def _print_table(page: Page, plan: Plan) -> None:
    sides = (plan.without_fixkit, plan.with_fixkit)
    cells = min(max((page.width - _LABEL) // 2 - _NUMBER - 1, 0), 30)
    longest = max(side.total for side in sides)
    full, part = ("#", ".") if page.is_ascii else ("█", "▏")
    titles = f"{'  without fixkit':{_NUMBER + 1 + cells}}  with fixkit"
    page.line((f"{'on each device':{_LABEL}}{titles}", "bold"))
    for key, label in {**{key: key.replace("_", " ") for key in _PARTS}, **_SUMS}.items():
        if key == "peak":
            page.line()
        style = "bold" if key == "total" else ""
        pieces = [(f"{label:{_LABEL}}", style)]
        for side in sides:
            count = getattr(side, key)
            bar = full * round(cells * count / longest) or part * bool(count and cells)
            colour = "cyan" if key != "total" else "green" if plan.fits(side) else "red"
            pieces += [(f"{format_size(count):>{_NUMBER}} ", style), (f"{bar:{cells}}", colour)]
        page.line(*pieces)


def _print_conclusion(page: Page, plan: Plan) -> None:
    with_fixkit, memory = plan.with_fixkit, plan.setup.memory
    near_limit = _CLOSE_TO_LIMIT * memory
    needs = f"it needs {format_size(with_fixkit.total)} of {format_size(memory)}"
    needs += f", and peaks in the {with_fixkit.peak_in}."
    if plan.fits(with_fixkit):
        page.paragraph(f"Fits: yes. With fixkit {needs}", "bold green")
        if not plan.fits(plan.without_fixkit):
            page.paragraph(
                f"Without fixkit it does not: it needs {format_size(plan.without_fixkit.total)}."
            )
        if with_fixkit.total > near_limit:
            page.paragraph("That is close to the limit, and within the estimate's error.", "yellow")
        return
    page.paragraph(f"Fits: no. With fixkit {needs}", "bold red")
    if not plan.suggestions:
        page.paragraph(
            "No change that was tried makes it fit. Use a smaller model or larger devices."
        )
        return
    page.paragraph("Each of these would fit, the smallest change first:")
    for number, suggestion in enumerate(plan.suggestions, 1):
        label = f"{number}. {format_size(suggestion.total):>9}  "
        for change in suggestion.changes:
            page.paragraph(change, label=label)
            label = "+ ".rjust(len(label))
    if any(suggestion.total > near_limit for suggestion in plan.suggestions):
        text = "is close to the limit, and within the estimate's error."
        page.paragraph(f"Above {format_size(near_limit)} {text}", "yellow")
