"""A tokenizer's vocabulary and special tokens, read without its fallback to UNK."""

import re
from typing import Protocol, runtime_checkable

from fixkit.common.text import listed

_BRACKETED = re.compile(r"<(?!0x)\S+>|\[[A-Z_]{3,}\]")


@runtime_checkable
class Tokenizer(Protocol):
    """The part of a transformers tokenizer that this fix calls."""

    def get_vocab(self) -> dict[str, int]: ...

    def get_added_vocab(self) -> dict[str, int]: ...

    def encode(self, text: str, *, add_special_tokens: bool = ...) -> list[int]: ...

    def add_special_tokens(self, special_tokens_dict: dict[str, str], /) -> int: ...


def find_tokenizer(processor: object) -> Tokenizer | None:
    """Return ``processor`` if it is a tokenizer, or the tokenizer inside a processor."""
    for candidate in (processor, getattr(processor, "tokenizer", None)):
        if isinstance(candidate, Tokenizer):
            return candidate
    return None


def special_token(tokenizer: object, role: str) -> str | None:
    """Return the token of a role. Old tokenizers log an error when an unset property is read."""
    if getattr(tokenizer, "__dict__", {}).get(f"_{role}_token", "") is None:
        return None
    token = getattr(tokenizer, f"{role}_token", None)
    return None if token is None else str(token)


class Vocabulary:
    """A snapshot of a tokenizer's vocabulary. Its special tokens are read afresh each time.

    A ``role`` is the kind of a special token: ``"eos"`` stands for ``tokenizer.eos_token``.

    Attributes:
        tokenizer: The tokenizer.
        ids: The id of each token.
        tokens: The token of each id.
        added: The ids of added tokens, special or not.
        size: The embedding size that covers every id. Ids may have gaps.
        ordinary_size: The embedding size that covers every token but the added ones.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.ids = tokenizer.get_vocab()
        self.tokens = {number: token for token, number in self.ids.items()}
        self.added = set(tokenizer.get_added_vocab().values())
        self.size = max(self.tokens, default=-1) + 1
        self.ordinary_size = max(self.tokens.keys() - self.added, default=-1) + 1

    def name(self, role: str) -> str | None:
        """Return the string that is set for a role, whether or not it is in the vocabulary."""
        return special_token(self.tokenizer, role)

    def id(self, role: str) -> int | None:
        """Return the id of a role's token, or None if it is unset or not in the vocabulary."""
        name = self.name(role)
        return None if name is None else self.ids.get(name)

    def is_control_token(self, number: int) -> bool:
        """Whether this token can be made a special token without changing how text is split.

        A reloaded tokenizer splits its special tokens out of any text that contains them.
        """
        added = getattr(self.tokenizer, "added_tokens_decoder", {}).get(number)
        if getattr(added, "special", False):
            return True
        return _BRACKETED.fullmatch(self.tokens.get(number, "")) is not None

    def show(self, numbers: list[int]) -> str:
        """Name the first few of these tokens."""
        return listed((repr(self.tokens[number]) for number in numbers), 3)
