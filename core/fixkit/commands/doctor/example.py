"""One example as the model would get it, token by token, with the trained tokens marked."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from fixkit.commands.page import Page
from fixkit.errors import FixkitError
from fixkit.fixes.collate.collator import Collator

_TURNS = (
    ("user", "What is 2 + 2?"),
    ("assistant", "It is 4."),
    ("user", "And doubled?"),
    ("assistant", "That makes 8."),
)
_IGNORED = -100
_MARK = "^"


def show_example(page: Page, tokenizer: Any, model: nn.Module) -> None:
    """Collate a conversation, or a pair if there is no chat template, and print its tokens."""
    sample: dict[str, Any]
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if getattr(tokenizer, "chat_template", None) and not has_encoder:
        page.heading(f"A conversation through fixkit.Collator ({_MARK} marks a trained token)")
        sample = {"messages": [{"role": role, "content": text} for role, text in _TURNS]}
    else:
        page.heading(f"A prompt and its completion ({_MARK} marks a trained token)")
        note = "The first line goes to the encoder, and the second is the decoder's labels."
        page.paragraph(note if has_encoder else "The tokenizer has no chat template.", label="  ")
        sample = {"prompt": _TURNS[0][1], "completion": f" {_TURNS[1][1]}"}
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batch = Collator(tokenizer, model=model if has_encoder else None)([sample])
    except Exception as error:  # A tokenizer's own errors have no common type.
        kind = "" if isinstance(error, FixkitError) else f"{type(error).__name__}: "
        page.paragraph(f"{kind}{error}", "yellow", label="  ")
        return
    ids, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
    trained = [label != _IGNORED for label in labels]
    rows = [(ids, [False] * len(ids)), (labels, trained)] if has_encoder else [(ids, trained)]
    for numbers, marked in rows:
        _show_tokens(page, [_text_of(tokenizer, number) for number in numbers], marked)
    count = sum(len(numbers) for numbers, _ in rows)
    page.paragraph(f"{sum(trained)} of {count} tokens are trained.", label="  ")
    for note in (str(warning.message) for warning in caught):
        if note.startswith("fixkit: "):
            page.paragraph(note.removeprefix("fixkit: "), "yellow", label="  ")


def _text_of(tokenizer: Any, number: int) -> str:
    """Return a token's text, or its entry in the vocabulary if it is only part of a character."""
    text = tokenizer.decode([number], clean_up_tokenization_spaces=False)
    return str(text if text and "\ufffd" not in text else tokenizer.convert_ids_to_tokens(number))


def _show_tokens(page: Page, tokens: list[str], trained: list[bool]) -> None:
    """Print the tokens between bars, with a line of marks below: a log file has no colours."""
    rows: list[list[tuple[str, bool]]] = [[]]
    for token, is_trained in zip(tokens, trained, strict=True):
        text = page.shown(token)
        used = sum(page.cells(earlier) + 1 for earlier, _ in rows[-1])
        if rows[-1] and 4 + used + page.cells(text) > page.width:
            rows.append([])
        rows[-1].append((text, is_trained))
        if token.endswith("\n"):
            rows.append([])
    for row in filter(None, rows):
        pieces = [("  |", "dim")]
        for text, is_trained in row:
            pieces += [(text, "bold green" if is_trained else ""), ("|", "dim")]
        page.line(*pieces)
        marks = " ".join((_MARK if flag else " ") * page.cells(text) for text, flag in row)
        if marks.strip():
            page.line((f"   {marks}", "green"))
