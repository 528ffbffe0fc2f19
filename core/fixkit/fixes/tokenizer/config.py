"""The ``tokenizer`` config section."""

from fixkit.config.section import Section


class TokenizerConfig(Section):
    """Settings of the tokenizer fix. Write a key as ``true`` to apply it to a run that works."""

    fill_special_tokens: bool = True
    """Whether a special token that is missing, or not in the vocabulary, gets an existing one."""

    add_pad_token: bool = False
    """Whether to add a new pad token where padding would share a token with EOS, BOS or UNK."""

    align_ids: bool = True
    """Whether the model's config and generation config get the tokenizer's ids."""

    stop_at_end_of_turn: bool = True
    """Whether generation also stops at the token with which the chat template ends a turn."""

    grow_embeddings: bool = True
    """Whether the embeddings and the LM head are resized for added tokens."""
