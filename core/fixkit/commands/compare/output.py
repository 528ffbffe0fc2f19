"""Prints a comparison: the steps side by side, the verdict, and the findings behind it."""

import re
from collections.abc import Callable, Sequence

from fixkit.commands.compare.processes import Outcome
from fixkit.commands.compare.verdict import Totals, Verdict, failure
from fixkit.commands.page import Page
from fixkit.commands.run.launcher import NO_TRAINER
from fixkit.common.text import format_bytes, plural
from fixkit.report.finding import Finding

_HEADLINES = {
    "agree": ("The results agree.", "bold green"),
    "differ": ("The results differ.", "bold yellow"),
    "rescued": ("The run was rescued, so the results differ.", "bold green"),
    "broken": ("The results differ.", "bold red"),
    "cannot tell": ("fixkit cannot tell.", "bold yellow"),
}
_MEASURES: dict[str, Callable[[Totals], str]] = {
    "loss": lambda step: "-" if step.loss is None else f"{step.loss:.6g}",
    "gradient norm": lambda step: f"{step.grad_norm:.6g}",
    "weight change": lambda step: f"{step.change_norm:.6g}",
    "peak memory": lambda step: format_bytes(step.peak_bytes),
    "step time": lambda step: "-" if step.seconds is None else f"{step.seconds * 1000:,.1f} ms",
}
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def print_comparison(without: Outcome, fixed: Outcome, verdict: Verdict) -> None:
    """Print to standard output."""
    page = Page()
    runs = {"without fixkit": without, "with fixkit": fixed}
    for name, run in runs.items():
        if failure(run) and run.output:
            page.heading(f"The end of the output {name}")
            for line in run.output:
                page.line(("  ", ""), (_COLOURS.sub("", line).expandtabs()[:1000], "dim"))
    if without.steps or fixed.steps:
        _print_steps(page, runs)
    headline, style = _HEADLINES[verdict.kind]
    page.line()
    page.paragraph(headline, style)
    page.paragraph(verdict.reason)
    _print_findings(page, fixed, verdict)


def _print_steps(page: Page, runs: dict[str, Outcome]) -> None:
    def row(measure: str, step: object, cells: Sequence[str], style: str = "") -> None:
        text = f"{step:>4}" + "".join(f"{cell:>17}" for cell in cells)
        page.line((f"{measure:14}", "bold"), (text, style))

    page.line()
    row("", "step", list(runs), "bold")
    totals = [[Totals.of(run, index) for index in range(run.steps)] for run in runs.values()]
    count = max(map(len, totals))
    for measure, show in _MEASURES.items():
        indices = range(1 if measure == "step time" and count > 1 else 0, count)
        for index in indices:
            cells = [show(steps[index]) if index < len(steps) else "-" for steps in totals]
            row(measure if index == indices[0] else "", index + 1, cells)

    notes = []
    ranks = [steps for run in runs.values() for steps in run.ranks.values()]
    if (world_size := max(len(run.ranks) for run in runs.values())) > 1:
        notes.append(f"Of {world_size} ranks: the mean loss, and the highest memory and time.")
    if not all(tensor.is_exact for steps in ranks for step in steps for tensor in step.tensors):
        notes.append("The weight change is estimated from a random projection.")
    for name, run in runs.items():
        if skipped := sum(step.skipped for step in next(iter(run.ranks.values()), [])):
            notes.append(f"The gradient scaler skipped {plural(skipped, 'step')} more {name}.")
    page.paragraph(" ".join(notes), "dim")


def _print_findings(page: Page, fixed: Outcome, verdict: Verdict) -> None:
    def section(title: str, findings: Sequence[Finding]) -> None:
        if findings:
            page.heading(title)
        for finding in findings:
            kind = finding.effect if finding.effect != "none" else finding.status
            setting = f" [{finding.setting}]" if finding.setting else ""
            page.paragraph(finding.message + setting, label=f"{finding.fix:10} {kind:15}")

    findings = [finding for finding in fixed.findings if finding.status != "not_needed"]
    causes = [finding for finding in findings if _can_explain(finding, verdict)]
    if verdict.kind == "agree":
        section("Changes that these steps do not show, but later ones may", causes)
    elif verdict.kind == "cannot tell":
        causes = []
    elif causes:
        section("Why", causes)
    else:
        page.paragraph(
            "The difference is unexplained: no finding of fixkit accounts for it.", "red"
        )
    section("Other findings" if causes else "Findings", [f for f in findings if f not in causes])
    if not fixed.saw_trainer and not fixed.exit_code:
        page.line()
        page.paragraph(f"Note: {NO_TRAINER.partition(' fixkit run cannot')[0]}")


def _can_explain(finding: Finding, verdict: Verdict) -> bool:
    if verdict.kind == "broken":
        return finding.status == "stopped"
    # What was rescued may have been a fault that the script caught and went on from.
    return finding.effect == "changed_result" or (
        finding.effect == "rescued" and verdict.kind != "agree"
    )
