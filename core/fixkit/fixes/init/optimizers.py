"""Checks that a run's optimizers hold the parameters that its model has now."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.common.optimizers import optimizer_params
from fixkit.common.tensors import is_plain, view_key
from fixkit.common.text import plural
from fixkit.errors import FixkitError
from fixkit.fixes.init.tied_weights import DROPPED_MARK
from fixkit.report.finding import Effect, Finding

if TYPE_CHECKING:
    from fixkit.run import Run

_SETTING = "init.check_optimizer"
_MAY_BE_MEANT = "They are trained only if the script gives them gradients itself."
_REMEDY = (
    "to_empty() and load_state_dict(assign=True) replace parameters. Build the optimizer after "
    "them, or load with fixkit.load_weights."
)


def check_optimizers(run: Run) -> list[Finding]:
    """Rebind what a restored tie replaced; raise if the optimizers hold only discarded ones."""
    own = {id(parameter): parameter for parameter in run.model.parameters()}
    others = {id(p) for _, companion in run.companions for p in companion.parameters()}
    held = {id(parameter): parameter for parameter in optimizer_params(run.optimizers)}
    stale = [parameter for key, parameter in held.items() if key not in own and key not in others]
    if not stale:
        return []

    free = {view_key(p): p for key, p in own.items() if key not in held}
    successors = {id(p): new for p in stale if (new := free.pop(view_key(p), None)) is not None}
    disconnected = not successors and len(stale) == len(held)
    trainable = [parameter for parameter in own.values() if parameter.requires_grad]
    if disconnected and not trainable and not any(parameter.is_meta for parameter in stale):
        return []  # What is trained lies outside a frozen model, as a soft prompt may.
    if disconnected and _are_discarded(stale, list(own.values())):
        raise FixkitError(
            "The optimizer holds parameters that are no longer the model's, so it would not train "
            f"them. {_REMEDY}"
        )
    if on_meta := sum(parameter.is_meta for parameter in stale):
        seen = f"The optimizer holds {plural(on_meta, 'tensor')} that the model has replaced."
        return [Finding("init", "warning", seen, f"Those are not trained. {_REMEDY}", _SETTING)]
    if disconnected:
        copied = all(any(_equal(p, ours) for ours in own.values()) for p in stale)
        seen = "The optimizer holds none of the model's parameters."
        done = "Unless it holds master copies, build it again after loading the weights."
        return [] if copied else [Finding("init", "warning", seen, done, _SETTING)]
    # A plain tensor that shares a parameter's memory is the script's own way to update it.
    replaced = [p for p in stale if id(p) in successors and isinstance(p, nn.Parameter)]
    if not replaced:
        return []

    marks = {vars(parameter).get(DROPPED_MARK) for parameter in replaced}
    effect: Effect = "rescued" if marks == {"rescued"} else "changed_result"
    if None not in marks and not run.policy.allows(effect):
        effect = "rescued"  # The mode allowed the tie, and the optimizer must follow it.
    seen = f"The optimizer held {plural(len(replaced), 'tensor')} that the model had replaced."
    finding = run.policy.decide(
        Finding("init", "fixed", seen, "Gave it the model's own.", _SETTING, effect=effect),
        "give it the model's own",
        doubt=_MAY_BE_MEANT if None in marks else "",
    )
    if finding.status == "fixed":
        _rebind(run.optimizers, {id(old): successors[id(old)] for old in replaced})
    return [finding]


def _are_discarded(stale: Sequence[torch.Tensor], own: Sequence[nn.Parameter]) -> bool:
    """Whether they look like the model's earlier parameters, and cannot be master copies."""
    if all(parameter.is_meta for parameter in stale):
        return True
    kinds = {(parameter.shape, parameter.dtype) for parameter in own}
    matrices = [parameter for parameter in stale if parameter.ndim > 1]
    return (
        bool(matrices)
        and all(isinstance(parameter, nn.Parameter) for parameter in stale)
        and all((parameter.shape, parameter.dtype) in kinds for parameter in stale)
        and not any(_equal(matrix, ours) for matrix in matrices for ours in own)
    )


def _equal(copy: torch.Tensor, parameter: torch.Tensor) -> bool:
    """Whether the first values agree, in the parameter's dtype."""
    if copy.shape != parameter.shape or not all(
        is_plain(tensor) and not tensor.is_meta for tensor in (copy, parameter)
    ):
        return False
    head = parameter.detach().flatten()[:64]
    return torch.equal(copy.detach().flatten()[:64].to(head), head)


def _rebind(optimizers: Sequence[torch.optim.Optimizer], new: dict[int, nn.Parameter]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [new.get(id(old), old) for old in group["params"]]
        for old in [old for old in optimizer.state if id(old) in new]:
            optimizer.state[new[id(old)]] = optimizer.state.pop(old)
