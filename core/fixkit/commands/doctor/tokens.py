"""Prints a sample token by token, with a mark under each one that is trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fixkit.commands.page import Page
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS

MARK = "^"

_ENDS = 100
"""The tokens that are shown at each end of a long sample."""


def show_sample(page: Page, tokenizer: Any, batch: Mapping[str, Any], *, has_encoder: bool) -> None:
    """Print the batch's first sample. An encoder-decoder's labels get lines of their own."""
    ids = batch[IDS][0].tolist()
    labels = batch[LABELS][0].tolist() if LABELS in batch and batch[LABELS].ndim == 2 else []
    sequences = [(ids, [False] * len(ids))]
    if has_encoder or len(labels) != len(ids):
        labels = [label for label in labels if label != IGNORE]
        sequences.append((labels, [True] * len(labels)))
    else:
        sequences = [(ids, [label != IGNORE for label in labels])]
    for numbers, trained in sequences:
        tokens = list(zip(numbers, trained, strict=True))
        if (hidden := len(tokens) - 2 * _ENDS) > _ENDS:
            _show_tokens(page, tokenizer, tokens[:_ENDS])
            page.paragraph(f"[... {hidden:,} more ...]", "dim", label="  ")
            tokens = tokens[-_ENDS:]
        _show_tokens(page, tokenizer, tokens)
    flags = [flag for _, trained in sequences for flag in trained]
    page.paragraph(f"{sum(flags):,} of {len(flags):,} tokens are trained.", label="  ")


def _text_of(tokenizer: Any, token_id: int) -> str:
    """Return a token's text, or its entry in the vocabulary if it is only part of a character."""
    if not 0 <= token_id < len(tokenizer):
        return f"<id {token_id}>"
    text = tokenizer.decode([token_id], clean_up_tokenization_spaces=False)
    return str(text if text and "\ufffd" not in text else tokenizer.convert_ids_to_tokens(token_id))


def _show_tokens(page: Page, tokenizer: Any, tokens: list[tuple[int, bool]]) -> None:
    """Print the tokens between bars, with a line of marks below: a log file has no colours."""
    lines: list[list[tuple[str, bool]]] = [[]]
    for token_id, is_trained in tokens:
        token = _text_of(tokenizer, token_id)
        text = page.shown(token)
        used = sum(page.cells(earlier) + 1 for earlier, _ in lines[-1])
        if lines[-1] and 4 + used + page.cells(text) > page.width:
            lines.append([])
        lines[-1].append((text, is_trained))
        if token.endswith("\n"):
            lines.append([])
    for line in filter(None, lines):
        pieces = [("  |", "dim")]
        for text, is_trained in line:
            pieces += [(text, "bold green" if is_trained else ""), ("|", "dim")]
        page.line(*pieces)
        marks = " ".join((MARK if flag else " ") * page.cells(text) for text, flag in line)
        if marks.strip():
            page.line((f"   {marks}", "green"))
