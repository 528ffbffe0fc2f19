"""What the ranks have seen, pooled so that all of them come to the same verdict."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

import torch.distributed as dist

_AGREED = {"on every rank": True}


@dataclass
class Evidence:
    """What is known after an update. A flag is set if it is set on any rank.

    Attributes:
        blind: Why a rank could not look, if it could not.
        meta: Tensors that have no values.
        non_finite: Weights that hold NaN or infinity.
        nan_buffers: Buffers that hold NaN.
        bad_loss: A loss of this update was not finite.
        targets: A loss of this update is known to have had targets left to learn.
        differentiable: A loss of this update was neither zero nor cut off from autograd.
        stepped: An optimizer took this step; no scaler skipped it.
        positive_rate: It did so with a learning rate above zero.
        steady_rate: That rate was not still warming up.
        trainable: Parameters that required a gradient at some backward pass.
        gradients: Some tensor has had a gradient.
        nonzero: Some gradient was not zero.
        held_gradients: A tensor that an optimizer holds has had a gradient.
        consumed: Hooks may use up the gradients during the backward pass.
        moved: Some weight has changed.
        stale: The optimizers hold nothing but lookalikes of the model's parameters.
        masters: The optimizers train tensors outside the model, which may be master copies.
        reentrant: Trained parameters that reentrant checkpointing may cut off.
        missing: Trainable parameters that have had no gradient on any rank.
        waiting: Those of them whose optimizer has not had its turn.
        unheld: Trainable parameters that no optimizer holds.
        still: Those of them that have not changed on any rank.
    """

    blind: str = ""
    meta: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)
    nan_buffers: list[str] = field(default_factory=list)
    bad_loss: bool = False
    targets: bool = False
    differentiable: bool = False
    stepped: bool = False
    positive_rate: bool = False
    steady_rate: bool = False
    trainable: list[str] = field(default_factory=list)
    gradients: bool = False
    nonzero: bool = False
    held_gradients: bool = False
    consumed: bool = False
    moved: bool = False
    stale: bool = False
    masters: bool = False
    reentrant: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list, metadata=_AGREED)
    waiting: list[str] = field(default_factory=list, metadata=_AGREED)
    unheld: list[str] = field(default_factory=list, metadata=_AGREED)
    still: list[str] = field(default_factory=list, metadata=_AGREED)


def pooled(own: Evidence) -> Evidence:
    """Return the evidence of all ranks. Every rank must call it, and gets the same."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return own
    ranks = [own] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    whole = Evidence()
    for each in fields(Evidence):
        values = [getattr(rank, each.name) for rank in ranks]
        if each.metadata:
            common = set(values[0]).intersection(*values[1:])
            value = [name for name in values[0] if name in common]
        elif isinstance(values[0], list):
            value = list(dict.fromkeys(name for names in values for name in names))
        else:
            value = next(filter(None, values), values[0])
        setattr(whole, each.name, value)
    return whole
