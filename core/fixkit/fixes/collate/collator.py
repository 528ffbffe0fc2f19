"""``Collator``: a ``collate_fn`` for conversations, text, and ragged or nested samples."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.collate import names, tokens
from fixkit.fixes.collate.columns import Columns, as_rows, top_columns
from fixkit.fixes.collate.facts import pads_left, read_facts, text_tokenizer
from fixkit.fixes.collate.layout import Rules, lay_out
from fixkit.fixes.collate.limits import check_samples
from fixkit.fixes.collate.names import LABELS, MASK
from fixkit.fixes.collate.notices import Notices, in_trainer
from fixkit.fixes.collate.packing.batch import find_isolation, packed
from fixkit.fixes.collate.plain import plain_batch
from fixkit.fixes.collate.probe import probe
from fixkit.fixes.collate.tally import Counts, Tally
from fixkit.fixes.collate.text.columns import count_without_target, encoded_columns, with_text
from fixkit.fixes.collate.text.encoder import Encoder
from fixkit.fixes.collate.text.rows import text_rows
from fixkit.fixes.collate.text.stops import Stops


class Collator:
    """Pads samples into a dict of tensors, with the right fill and a mask for each field.

    Rows with ``messages``, a ``prompt`` and a ``completion``, or ``text`` are tokenized first, and
    get labels for the assistant's turns, the completion or the whole text.

    Args:
        tokenizer: Tokenizes text, and gives the pad id and the side to pad on. It needs no pad
            token, and is never changed. A processor that holds a tokenizer will do.
        model: The model that the batches are for. Only keys that its ``forward`` names are added.
            Unless it is causal and padded on the right, it is run on a few tokens now, to find the
            padding that leaves its output alone. No reference to it is kept.
        pack: Whether several samples may share a row. The model is run now, to see that it keeps
            them apart.
        fill: Values to pad with, by key, for fields whose name does not give the right one.
        max_length: The most tokens that a sample keeps. By default text is cut to what the model
            takes, and ids are not cut.

    Attributes:
        tokenizer: The tokenizer that was given.
        pack: Whether packing was asked for.
        text_columns: The columns that text is read from. A trainer must not drop them.
        mask_columns: The columns that mark the tokens to train on. The same holds for them.
    """

    text_columns: tuple[str, ...] = names.TEXT_COLUMNS
    mask_columns: tuple[str, ...] = names.TARGET_MASKS

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        model: nn.Module | None = None,
        pack: bool = False,
        fill: Mapping[str, float] | None = None,
        max_length: int | None = None,
    ) -> None:
        _check_arguments(tokenizer, model, fill, max_length)
        self.tokenizer = tokenizer
        self.pack = bool(pack)
        self._fill = dict(fill or {})
        self._max_length = max_length
        self._facts = facts = read_facts(tokenizer, model)
        self._notices = Notices()
        self._isolation = find_isolation(model, facts, self._notices) if pack else None
        self._tolerance = None if model is None else probe(model, facts)
        tokenizes = callable(text_tokenizer(tokenizer)) and hasattr(
            text_tokenizer(tokenizer), "get_added_vocab"
        )
        self._encoder = Encoder(tokenizer, facts, self._notices) if tokenizes else None
        self._stops = Stops(model, facts)
        self._tally = Tally(shared=tokenizes or max_length is not None)

    @property
    def counts(self) -> Counts:
        """The ``samples`` so far: ``truncated``, ``tokens_lost`` and ``without_target``."""
        return self._tally.counts

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        """Return the batch for ``samples``, which are left as they are."""
        rows = as_rows(samples)
        check_samples(rows)
        if self._encoder is None or (texts := text_rows(rows, self._facts)) is None:
            return self._batch(top_columns(rows), self._max_length)
        columns = encoded_columns(texts, self._encoder)
        self._stops.add(self._encoder.terminators, self._notices)
        batch = self._batch(columns, self._max_length or self._facts.context, from_text=True)
        return with_text(batch, texts, self._rules())

    def _batch(
        self, columns: Columns, length: int | None, from_text: bool = False
    ) -> dict[str, Any]:
        facts = self._facts
        if not facts.accepts("label") and facts.accepts(LABELS) and LABELS not in columns:
            columns = {LABELS if key == "label" else key: rows for key, rows in columns.items()}
        if tokens.has_token_rows(columns):
            columns = self._edited(columns, length, from_text)
        # A trainer packs inside the model, so that evaluation and microbatches keep their samples.
        if self._isolation is None or in_trainer():
            return self._padded(columns, self._rules())
        if not tokens.has_token_rows(columns):
            raise FixkitError(
                "Packing needs text, or one list of 'input_ids', in each row. Turn packing off."
            )
        batch = self._padded(columns, dataclasses.replace(self._rules(), left=False))
        lengths = list(map(len, columns[names.IDS]))
        return packed(batch, lengths, self._isolation, facts, self._fill, self._notices)

    def _padded(self, columns: Columns, rules: Rules) -> dict[str, Any]:
        facts, tolerance = self._facts, self._tolerance
        special = rules.left or self._fill or (tolerance and tolerance.not_right)
        if not special and facts.accepts(MASK) and (batch := plain_batch(columns, facts.pad_id)):
            return batch
        return lay_out(columns, rules)

    def _edited(self, columns: Columns, length: int | None, from_text: bool) -> Columns:
        facts = self._facts
        bos = None if in_trainer() else facts.bos_id  # There the guard does it, if it is to.
        if bos is not None and (rows := tokens.doubled_bos(columns, bos)):
            mended = tokens.without_first_token(columns, rows)
            seen = (
                f"Some samples start with two BOS tokens. {'One' if mended else 'None'} is dropped."
            )
            self._notices.warn(seen, "Tokenize rendered text with add_special_tokens=False.")
            columns = mended or columns
        columns = tokens.with_labels(columns, facts, self._notices, always=self.pack)
        if from_text or length is not None:
            lost = [0] * len(columns[names.IDS])
            shifted = not (facts.encoder_decoder or facts.encoder_only)
            if length is not None:
                whole = columns
                columns, lost = tokens.truncated(whole, facts, length)
                if from_text and not shifted and self._encoder is not None:
                    columns = tokens.with_closing_token(columns, whole, self._encoder.closing_id)
            self._tally.add(lost, count_without_target(columns, shifted), length, self._notices)
        return columns

    def _rules(self) -> Rules:
        left = pads_left(self.tokenizer)
        return Rules(self._facts, self._tolerance, left, self._fill, self._notices)


def _check_arguments(tokenizer: Any, model: Any, fill: Any, max_length: Any) -> None:
    if isinstance(tokenizer, str | nn.Module):
        raise FixkitError(
            f"Collator takes a tokenizer first, not a {type(tokenizer).__name__}. "
            "Call Collator(tokenizer, model=model)."
        )
    if model is not None and not isinstance(model, nn.Module):
        raise FixkitError(f"model= takes a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(fill, Mapping | None) or not all(
        isinstance(value, int | float) for value in (fill or {}).values()
    ):
        raise FixkitError(f"fill= takes a number for each key, as in {{'tags': -1}}: {fill!r}.")
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise FixkitError(f"max_length= takes a whole number of tokens above 0: {max_length!r}.")
