"""The ``collate`` config section."""

from fixkit.config.section import Section


class CollateConfig(Section):
    """Settings of the collate fix."""

    pad_ragged: bool = True
    """Whether samples that the collator cannot stack are padded and handed to it again."""

    repeat_entries: bool = True
    """Whether a short list of entries is padded at the front by repeating its first entry."""

    restore_eos: bool = True
    """Whether a real EOS that the collator masked as padding is put back in the labels."""

    apply_masks: bool = True
    """Whether tokens that an assistant or completion mask rules out are taken out of the labels."""

    single_bos: bool = True
    """Whether a sample that starts with two BOS tokens loses one."""

    require_targets: bool = True
    """Whether a run stops if its training data has no label tokens at all."""

    pack: bool = False
    """Whether samples are packed while the model trains, to avoid computing on padding."""
