"""The ``collate`` config section."""

import math
from collections.abc import Mapping
from typing import Any

from fixkit.config.section import Section, read_number


class CollateConfig(Section):
    """Settings of the collate fix."""

    pad_ragged: bool = True
    """Whether samples that will not stack are padded or run apart. Written as ``true``, token
    fields are padded even where the step is not known to ignore the padding."""

    fill: dict[Any, Any] | None = None
    """The value that pads each field of samples that will not stack, by name or by position."""

    repeat_entries: bool = True
    """Written as ``true``, a short list of entries is padded at the front with its first entry."""

    restore_eos: bool = True
    """Whether a real EOS that the collator masked as padding is put back in the labels."""

    apply_masks: bool = True
    """Whether tokens that an assistant or completion mask rules out are taken out of the labels."""

    single_bos: bool = True
    """Whether a sample that starts with two BOS tokens loses one."""

    require_targets: bool = True
    """Whether a run stops if its training data has no label tokens at all."""

    check_labels: bool = True
    """Whether the ids and labels of the first batches are checked against the model."""

    expect_eos: bool = True
    """Whether there is a warning if no sample ends in EOS."""

    keep_na_words: bool = True
    """Written as ``true``, an answer such as "None" in Ludwig's CSV is text, and not missing."""

    show_sample: bool = True
    """Whether the report shows a decoded sample, with its trained tokens marked."""

    pack: bool = False
    """Whether samples are packed while the model trains, to avoid computing on padding."""

    @classmethod
    def _read_fill(cls, given: Any) -> Any:
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise ValueError("give a number for each field, as in {input_ids: 0, labels: -100}")
        if len(set(map(str, given))) < len(given):
            raise ValueError("a position is given twice; keep one")
        given = {k: read_number(v) if isinstance(v, str) else v for k, v in given.items()}
        for key, value in given.items():
            if not (key and isinstance(key, str)) and not (type(key) is int and key >= 0):
                raise ValueError(f"{key!r} is neither a field's name nor a position from 0")
            if not isinstance(value, int | float) or math.isnan(value):
                raise ValueError(f"the value for {key!r} must be a number, not {value!r}")
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise ValueError(f"the value for {key!r} does not fit in 64 bits")
        return given
