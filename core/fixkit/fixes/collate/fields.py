"""What the name of a field says about it: its role, its pad value and its mask."""

import re
from enum import Enum, auto
from functools import lru_cache

IGNORE = -100
IDS = "input_ids"
MASK = "attention_mask"
LABELS = "labels"
POSITIONS = "position_ids"

CONVERSATIONS = ("messages", "conversations", "conversation")
TEXT_COLUMNS = (
    *CONVERSATIONS,
    *("prompt", "completion", "text", "system", "tools", "chat_template_kwargs"),
)
ALPACA_COLUMNS = ("instruction", "input", "context", "output", "response", "history")
LOSS_MASKS = ("assistant_masks", "assistant_mask", "completion_mask", "completion_masks")
"""Columns that hold 1 for each token to train on, and 0 for the others."""


_TEXTS = ("prompt_ids", "completion_ids", "response_ids", "chosen_ids", "rejected_ids")


class Role(Enum):
    """What a field holds, which decides its pad value."""

    TOKENS = auto()
    LABELS = auto()
    MASK = auto()
    INDICES = auto()  # Positions and segment ids, which the attention mask covers.
    OTHER = auto()


@lru_cache(maxsize=1024)
def field_role(key: object) -> Role:
    """Return the role of the field called ``key``."""
    name = str(key).lower()
    words = set(re.split(r"[^a-z]+", name))
    if name.endswith(IDS):
        return Role.TOKENS
    if words & {"mask", "masks"}:
        return Role.MASK
    if name.endswith((POSITIONS, "token_type_ids")):
        return Role.INDICES
    if words & {"weight", "weights", "logits", "probs", "scores", "lengths"}:
        return Role.OTHER
    if words & {"label", "labels", "target", "targets", "tags"}:
        return Role.LABELS
    if name in ("ids", "tokens") or name.endswith(("token_ids", "_tokens", *_TEXTS)):
        return Role.TOKENS
    return Role.OTHER


def fill_for(key: object, pad_id: int) -> int:
    """Return the value that pads the field called ``key``."""
    if key == "special_tokens_mask":
        return 1
    return {Role.TOKENS: pad_id, Role.LABELS: IGNORE}.get(field_role(key), 0)


def is_ids(key: object) -> bool:
    """Whether ``key`` is ``input_ids``, with or without a prefix such as ``decoder_``."""
    return isinstance(key, str) and key.endswith(IDS)


def sibling(ids_key: str, name: str) -> str:
    """Return ``name`` with the prefix of ``ids_key``, as in ``decoder_attention_mask``."""
    return ids_key.removesuffix(IDS) + name


def mask_key_for(key: object) -> str:
    """Return the name of the mask that goes with a field."""
    return sibling(str(key), MASK) if is_ids(key) else f"{key}_mask"


def dotted(path: tuple[object, ...]) -> str:
    """Return the name of a nested field as messages print it."""
    return repr(".".join(map(str, path)) or IDS)
