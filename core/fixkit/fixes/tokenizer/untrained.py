"""Finds special tokens whose rows were never trained and are frozen."""

import torch

from fixkit.fixes.tokenizer.grow import mean_row
from fixkit.fixes.tokenizer.model import TextModel, is_plain, layer_of
from fixkit.fixes.tokenizer.vocabulary import Vocabulary

_CLOSE = 0.05
"""Rows are the same if they are this share of a typical row's distance from the mean apart."""


def frozen_untrained(vocabulary: Vocabulary, model: TextModel, markers: list[int]) -> list[int]:
    """Return the added tokens that this run will use but cannot learn.

    Args:
        vocabulary: The tokenizer's tokens.
        model: The model.
        markers: The tokens that the chat template writes.
    """
    added = sorted(number for number in vocabulary.added if number < model.rows)
    if not added or not any(parameter.requires_grad for parameter in model.module.parameters()):
        return []
    found: set[int] = set()
    for table in model.tables:
        weight = layer_of(table)._parameters.get("weight")
        if weight is None or weight.ndim != 2 or weight.is_meta or not is_plain(weight):
            continue
        if not any(parameter.requires_grad for parameter in table.parameters()):
            found.update(_untrained(weight.detach(), added, markers))
    only_pad = {vocabulary.id("pad")} - {vocabulary.id("eos"), *markers}
    return sorted(found - only_pad)


def _untrained(weight: torch.Tensor, added: list[int], markers: list[int]) -> list[int]:
    mean = mean_row(weight).float()
    sample = weight[:: max(1, len(weight) // 1024)].float()
    close = _CLOSE * (sample - mean).norm(dim=1).median()
    rows = weight[added].float()
    # Resizing puts new rows at the mean.
    found = [n for n, hit in zip(added, (rows - mean).norm(dim=1) < close / 5, strict=True) if hit]
    # Reserved rows decay to zero or drift together. Most are never used, so only markers count.
    for index, number in enumerate(added):
        if number in markers:
            alike = int(((rows - rows[index]).norm(dim=1) < close).sum())
            if alike > 1 or rows[index].norm() < close:
                found.append(number)
    return found
