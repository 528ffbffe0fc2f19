"""The ``collate`` config section."""

from fixkit.config.section import Section


class CollateConfig(Section):
    """Settings of the collate fix."""

    pad_ragged: bool = True
    """Whether samples that the collator cannot stack are padded and handed to it again."""

    repeat_entries: bool = True
    """Whether a short list of entries is filled at the front by repeating its first entry."""

    restore_eos: bool = True
    """Whether a real EOS that the collator masked as padding is put back in the labels."""
