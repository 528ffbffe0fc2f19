"""Draws the answer of ``fixkit plan`` on a terminal or in a log file."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.commands.page import Page
from fixkit.commands.plan.setup import GIB

if TYPE_CHECKING:
    from fixkit.commands.plan.answer import Answer

_PARTS = ("weights", "gradients", "optimizer_state", "activations", "logits", "workspace")
_SUMS = {"peak": "peak at once", "reserve": "reserve", "total": "total"}
_LABEL, _NUMBER = 16, 11
_CLOSE = 0.9


def size(count: float) -> str:
    """Return a number of bytes in a unit that suits it."""
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.0f} MiB"


def show(answer: Answer) -> None:
    """Print the setup, the table, the verdict, the ways out and the assumptions."""
    page, setup = Page(), answer.setup
    counts = f"{answer.parameters:,} parameters, {answer.trainable:,} trainable"
    page.paragraph(f"{setup.model}: {counts}", "bold")
    page.paragraph(", ".join(_described(answer)))
    page.line()
    _table(page, answer)
    page.line()
    _verdict(page, answer)
    page.line()
    for assumption in answer.assumptions:
        page.paragraph(assumption, "dim", label="- ")


def _described(answer: Answer) -> list[str]:
    setup = answer.setup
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
        f"{setup.devices} x {size(setup.memory)} {setup.device}{spread}",
    ]
    return list(filter(None, words))


def _table(page: Page, answer: Answer) -> None:
    sides = (answer.stock, answer.fixed)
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
            colour = "cyan" if key != "total" else "green" if answer.fits(side) else "red"
            pieces += [(f"{size(count):>{_NUMBER}} ", style), (f"{bar:{cells}}", colour)]
        page.line(*pieces)


def _verdict(page: Page, answer: Answer) -> None:
    fixed, memory = answer.fixed, answer.setup.memory
    needs = f"it needs {size(fixed.total)} of {size(memory)}, and peaks in the {fixed.peak_in}."
    if answer.fits(fixed):
        page.paragraph(f"Fits: yes. With fixkit {needs}", "bold green")
        if not answer.fits(answer.stock):
            page.paragraph(f"Without fixkit it does not: it needs {size(answer.stock.total)}.")
        if fixed.total > _CLOSE * memory:
            page.paragraph("That is close to the limit, and within the estimate's error.", "yellow")
        return
    page.paragraph(f"Fits: no. With fixkit {needs}", "bold red")
    if not answer.remedies:
        page.paragraph(
            "No change that was tried makes it fit. Use a smaller model or larger devices."
        )
        return
    page.paragraph("Each of these would fit, the smallest change first:")
    for number, remedy in enumerate(answer.remedies, 1):
        label = f"{number}. {size(remedy.total):>9}  "
        for change in remedy.changes:
            page.paragraph(change, label=label)
            label = "+ ".rjust(len(label))
    if any(remedy.total > _CLOSE * memory for remedy in answer.remedies):
        text = (
            f"Above {size(_CLOSE * memory)} is close to the limit, and within the estimate's error."
        )
        page.paragraph(text, "yellow")
