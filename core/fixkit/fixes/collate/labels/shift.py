"""Tells whether labels are a copy of the input ids, or were shifted by the collator already."""

import torch

from fixkit.fixes.collate.fields import IGNORE


def label_shift(
    ids: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor | None = None
) -> int | None:
    """Return how many positions after its own each label's token stands in ``ids``.

    Args:
        ids: The input ids, ``[..., S]``.
        labels: The labels, with -100 where there is none.
        mask: The attention mask. With it, a sample's last label may be a token that its ids lack.

    Returns:
        0 if the labels copy the ids, so that the loss must shift them. 1 if they are shifted
        already. None if they are something else, such as tags or the tokens of a masked LM.
    """
    if ids.shape != labels.shape:
        return None
    ignored = labels == IGNORE
    if ((labels == ids) | ignored).all():
        return 0
    compared = ~ignored[..., :-1]
    if mask is not None:
        compared = compared & (mask[..., 1:] != 0)
    matches = (labels[..., :-1] == ids[..., 1:])[compared]
    return 1 if len(matches) and matches.all() else None
