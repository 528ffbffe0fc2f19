"""``Collator``: a ``collate_fn`` for conversations, text, and ragged or nested samples."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.collate.chat.batch import encoded_columns, text_samples, with_text
from fixkit.fixes.collate.chat.encode import Encoder, StopTokens
from fixkit.fixes.collate.columns import Columns, as_samples, has_token_lists, top_columns
from fixkit.fixes.collate.fields import ALPACA_COLUMNS, IDS, LABELS, LOSS_MASKS, TEXT_COLUMNS
from fixkit.fixes.collate.labels.bos import doubled_bos_in_columns, without_first_token
from fixkit.fixes.collate.labels.loss_masks import with_labels
from fixkit.fixes.collate.limits import check_samples
from fixkit.fixes.collate.model_info import is_left_padding, read_model_info, text_tokenizer
from fixkit.fixes.collate.packing.batch import find_isolation, packed
from fixkit.fixes.collate.padding import PaddingRules, pad_columns
from fixkit.fixes.collate.pickle_compat import RenamedAttributes
from fixkit.fixes.collate.probe import probe_padding
from fixkit.fixes.collate.reporting import Reporter, current_trainer, in_trainer
from fixkit.fixes.collate.truncation import (
    Counts,
    SampleCounter,
    count_without_labels,
    truncated,
    with_closing_token,
)


class Collator(RenamedAttributes):
    """Pads samples into a dict of tensors, with the right pad value and a mask for each field.

    Samples with ``messages``, a ``prompt`` and a ``completion``, ``text``, or an ``instruction``
    and an ``output`` are tokenized first, and get labels for the answers or the whole text.

    Args:
        tokenizer: Tokenizes text, and gives the pad id and the side to pad on. It needs no pad
            token, and is never changed. A processor that holds a tokenizer will do.
        model: The model that the batches are for. Only keys that its ``forward`` names are added.
            Unless it is causal and padded on the right, it is run on a few tokens now, to find the
            padding that does not change its output. No reference to it is kept.
        pack: Whether to pack several samples into each row of the batch. The model is run now, to
            check that they do not attend to each other.
        fill: Values to pad with, by key or by position. A field whose name does not give its
            value is otherwise padded with 0, with a warning.
        max_length: The most tokens that a sample keeps. By default text is truncated to the
            model's context length, and token ids are not truncated.

    Attributes:
        tokenizer: The tokenizer that was given.
        pack: Whether packing was asked for.
        text_columns: The columns that text is read from. A trainer must not drop them.
        mask_columns: The columns that hold loss masks. A trainer must not drop them either.
    """

    text_columns: tuple[str, ...] = (*TEXT_COLUMNS, *ALPACA_COLUMNS)
    mask_columns: tuple[str, ...] = LOSS_MASKS

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        model: nn.Module | None = None,
        pack: bool = False,
        fill: Mapping[Any, float] | None = None,
        max_length: int | None = None,
    ) -> None:
        _check_arguments(tokenizer, model, fill, max_length)
        self.tokenizer = tokenizer
        self.pack = bool(pack)
        self._fill = dict(fill or {})
        self._fill |= {str(key): value for key, value in self._fill.items()}  # As for tuples.
        self._max_length = max_length
        self._info = info = read_model_info(tokenizer, model)
        self._reporter = Reporter()
        self._isolation = find_isolation(model, info, self._reporter) if pack else None
        self._support = None if model is None else probe_padding(model, info)
        tokenizes = callable(text_tokenizer(tokenizer)) and hasattr(
            text_tokenizer(tokenizer), "get_added_vocab"
        )
        self._encoder = Encoder(tokenizer, info, self._reporter) if tokenizes else None
        self._stops = StopTokens(model, info)
        self._counter = SampleCounter(shared=tokenizes or max_length is not None)

    @property
    def counts(self) -> Counts:
        """The ``samples`` so far: ``truncated``, ``tokens_lost`` and ``without_target``."""
        return self._counter.counts

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        """Return the batch for ``samples``, without modifying them."""
        samples = as_samples(samples)
        current_trainer()  # A guard then goes on telling it of its trainer.
        check_samples(samples)
        if self._encoder is None or (texts := text_samples(samples, self._info)) is None:
            return self._batch(top_columns(samples), self._max_length)
        columns = encoded_columns(texts, self._encoder)
        self._stops.add(self._encoder.end_of_turn_ids, self._reporter)
        batch = self._batch(columns, self._max_length or self._info.max_positions, from_text=True)
        return with_text(batch, texts, self._rules())

    def _batch(
        self, columns: Columns, length: int | None, from_text: bool = False
    ) -> dict[str, Any]:
        info = self._info
        if not info.accepts("label") and info.accepts(LABELS) and LABELS not in columns:
            columns = {LABELS if key == "label" else key: value for key, value in columns.items()}
        if has_token_lists(columns):
            columns = self._edited(columns, length, from_text)
        # In a trainer, packing happens inside the model: evaluation and microbatches stay padded.
        if self._isolation is None or in_trainer():
            return pad_columns(columns, self._rules())
        if not has_token_lists(columns):
            raise FixkitError(
                "Packing needs text, or one list of 'input_ids', in each sample. Turn packing off."
            )
        batch = pad_columns(columns, dataclasses.replace(self._rules(), left=False))
        lengths = list(map(len, columns[IDS]))
        return packed(batch, lengths, self._isolation, info, self._fill, self._reporter)

    def _edited(self, columns: Columns, length: int | None, from_text: bool) -> Columns:
        info = self._info
        trainer = current_trainer()
        bos = info.bos_id if trainer is None or trainer.single_bos else None
        if bos is not None and (doubled := doubled_bos_in_columns(columns, bos)):
            fixed = without_first_token(columns, doubled)
            seen = (
                f"Some samples start with two BOS tokens. {'One' if fixed else 'None'} is dropped."
            )
            self._reporter.warn(seen, "Tokenize rendered text with add_special_tokens=False.")
            columns = fixed or columns
        columns = with_labels(columns, info, self._reporter, always=self.pack)
        if from_text or length is not None:
            lost = [0] * len(columns[IDS])
            shifted = not (info.encoder_decoder or info.encoder_only)
            if length is not None:
                whole = columns
                columns, lost = truncated(whole, info, length)
                if from_text and not shifted and self._encoder is not None:
                    columns = with_closing_token(columns, whole, self._encoder.closing_id)
            self._counter.add(lost, count_without_labels(columns, shifted), length, self._reporter)
        return columns

    def _rules(self) -> PaddingRules:
        left = is_left_padding(self.tokenizer)
        return PaddingRules(self._info, self._support, left, self._fill, self._reporter)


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
        raise FixkitError(f"max_length= takes a positive number of tokens: {max_length!r}.")
