"""Finds the samples that hold text, and turns them into columns of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.collate.chat.alpaca import INSTRUCTION
from fixkit.fixes.collate.chat.encode import Encoder, TextSample, source_of
from fixkit.fixes.collate.chat.messages import is_conversation
from fixkit.fixes.collate.columns import Columns, top_columns
from fixkit.fixes.collate.fields import ALPACA_COLUMNS, IDS, LABELS, TEXT_COLUMNS, Role, field_role
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.padding import PaddingRules, pad_columns
from fixkit.fixes.collate.samples import is_numeric, is_sequence, members


class TextBatch(dict[Any, Any]):
    """A batch whose text columns can be indexed, but are left out of ``model(**batch)``."""

    text: Mapping[Any, Any] = {}

    def __missing__(self, key: Any) -> Any:
        return self.text[key]


def text_samples(items: Sequence[Any], info: ModelInfo) -> list[TextSample] | None:
    """Return the samples as mappings if they hold text and no token ids."""
    if not info.accepts(IDS):
        return None
    samples = [as_mapping(sample) for sample in items]
    if any(
        field_role(key) is Role.TOKENS and is_sequence(sample[key])
        for sample in samples
        for key in sample
    ):
        return None
    sources = [source_of(sample) for sample in samples]
    if not any(sources) or any(key in (info.forward_args or ()) for key in sources):
        return None
    if None in sources:
        raise FixkitError(
            f"Sample {sources.index(None)} has no 'messages', 'prompt' and 'completion', "
            "'instruction' and 'output', or 'text', unlike others in its batch. Give it one of "
            "them, or drop it."
        )
    # Text beside an array, such as an image, is a caption for the user's own code to read.
    arrays = any(is_sequence(value) and is_numeric(value) for value in samples[0].values())
    return None if arrays and set(sources) == {"text"} else samples


def as_mapping(sample: Any) -> TextSample:
    """Return a sample's columns. A bare string or conversation gets its usual name."""
    if isinstance(sample, str):
        return {"text": sample}
    named = members(sample)
    if named is None:
        return {"messages": sample} if is_conversation(sample) else {}
    return named


def encoded_columns(samples: list[TextSample], encode: Encoder) -> Columns:
    """Return the tokens of ``samples``, and the columns that hold numbers in all of them."""
    read = (*TEXT_COLUMNS, *(ALPACA_COLUMNS if source_of(samples[0]) == INSTRUCTION else ()))
    kept = [
        key
        for key in samples[0]
        if key not in read and all(is_numeric(sample.get(key)) for sample in samples)
    ]
    encoded = []
    for number, sample in enumerate(samples):
        try:
            encoded.append({**encode(sample), **{key: sample[key] for key in kept}})
        except FixkitError as error:
            raise FixkitError(f"Sample {number}: {error}") from error.__cause__
        for key in (LABELS, "label"):
            if sample.get(key) is not None and key not in kept:
                raise FixkitError(
                    f"Sample {number}, key {key!r}, is not a number in every sample. Turn classes "
                    "into numbers, or drop the key to train on the text."
                )
    return top_columns(encoded)


def with_text(batch: dict[Any, Any], samples: list[TextSample], rules: PaddingRules) -> TextBatch:
    """Return ``batch`` as a ``TextBatch``, with the remaining columns of ``samples``."""
    result = TextBatch(batch)
    keys = dict.fromkeys(key for sample in samples for key in sample if key not in batch)
    result.text = {
        key: _column(key, [sample.get(key) for sample in samples], rules) for key in keys
    }
    return result


def _column(key: Any, values: list[Any], rules: PaddingRules) -> Any:
    try:
        return pad_columns({key: values}, rules)[key]
    except FixkitError:  # Messages need not have the same keys.
        return values
