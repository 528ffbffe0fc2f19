"""What token weighting has to report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fixkit.fixes.loss.token_counts import SkipReason, Totals
from fixkit.report.finding import Finding
from fixkit.report.policy import Policy

SETTING = "loss.weigh_by_tokens"
_WARNING = "accumulation warning"
_LEFT = "accumulation"


def weighted(counts: Sequence[float], totals: Totals, ranks: int) -> Finding:
    """Return the finding of an update whose gradient was changed."""
    done = "Every label token now counts the same, as in one large batch."
    if _rescales(totals):
        scale = totals.trainer_scale
        factor = f"1/{scale:.3g}" if scale > 1 else f"{1 / scale:.3g}"
        done += (
            f" That multiplies such an update's gradient by about {factor}. The logged loss is not "
            f"changed: where the trainer logs the sum of its scaled losses, that is {scale:.3g} "
            "times the mean."
        )
    else:
        done += " The logged loss is not changed, and is not the token-weighted one."
    seen = _counts(counts, ranks) + ", and " + _difference(totals)
    return Finding("loss", "fixed", seen, done, SETTING, "accumulation fixed", "changed_result")


def _rescales(totals: Totals) -> bool:
    """Whether token weighting changes the size of the gradient, and not only its direction."""
    return bool(totals.trainer_scale) and abs(totals.trainer_scale - 1) > 0.01


def withheld(change: Finding, reason: SkipReason | None, policy: Policy) -> Finding:
    """Return the warning in place of ``change``, which ``reason`` or else the mode rules out."""
    change = dataclasses.replace(change, topic=_WARNING)
    if reason not in (None, SkipReason.UNPROVED):
        return _warning(change.seen, f"It is not corrected: {reason.value}.")
    doubt = f"But {reason.value}." if reason else ""
    return policy.decide(change, "weight the microbatches by their label tokens", doubt=doubt)


def manual(counts: Sequence[float]) -> Finding:
    """Return the warning about a script's own accumulation of mean losses."""
    return _warning(
        f"{_counts(counts, 1)}, and their mean losses counted the same.",
        f"It is not corrected: {SkipReason.MANUAL.value}. For the update of one large batch, "
        "divide summed losses by the update's number of label tokens.",
    )


def interrupted(reason: SkipReason) -> list[Finding]:
    """Return the findings of a run in which token weighting ends after it has changed gradients."""
    seen = "Microbatches had different numbers of label tokens."
    done = "They were weighted by them, up to the point that the warning names."
    return [
        Finding("loss", "fixed", seen, done, SETTING, "accumulation fixed", "changed_result"),
        _warning(
            f"Token weighting has ended in the middle of the run: {reason.value}.",
            f"From there on the trainer's weighting applies. For one weighting throughout, set "
            f"`{SETTING}: false`.",
        ),
    ]


def not_applicable(reason: SkipReason) -> Finding:
    """Return the finding of a run whose loss is not of the kind that is weighted."""
    seen = f"Microbatches keep the trainer's weighting: {reason.value}."
    return Finding("loss", "not_needed", seen, setting=SETTING, topic=_LEFT)


def chosen_by_user(setting: str) -> Finding:
    """Return the finding of a run in which a setting of the trainer decides the weighting."""
    seen = f"Microbatches and ranks keep the weighting that {setting} gives them."
    done = f"`{SETTING}: true` would override it."
    return Finding("loss", "not_needed", seen, done, SETTING, _LEFT)


def _warning(seen: str, done: str) -> Finding:
    return Finding("loss", "warning", seen, done, SETTING, _WARNING)


def _counts(counts: Sequence[float], ranks: int) -> str:
    has_weights = any(count % 1 for count in counts)
    listed = ", ".join(f"{count:,.{2 * has_weights}f}" for count in counts[:8]) or "no"
    more = ", ..." if len(counts) > 8 else ""
    where = " (by their class weights)" if has_weights else ""
    where += f" on one of {ranks} ranks" if ranks > 1 else ""
    return f"The microbatches of an update had {listed}{more} label tokens{where}"


def _difference(totals: Totals) -> str:
    if _rescales(totals):
        return f"the trainer's loss scales add up to {totals.trainer_scale:.3g}, not to 1."
    return "the trainer does not give every label token the same weight in a mean."
