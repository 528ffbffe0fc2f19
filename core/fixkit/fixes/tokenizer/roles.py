"""Gives the EOS, BOS, UNK and pad roles tokens that are in the vocabulary."""

import re
from collections.abc import Iterator
from functools import partial

from fixkit.fixes.tokenizer.model import TextModel
from fixkit.fixes.tokenizer.outcome import Change, warning
from fixkit.fixes.tokenizer.vocabulary import Vocabulary
from fixkit.report.finding import Finding

NEW_PAD = "<|pad|>"

_USUAL = {
    "eos": ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>"),
    "unk": ("<unk>", "[UNK]"),
}
_PAD_NAME = re.compile(r"[<\[]\|?(pad|padding|pad_token|\w+_pad_id)\|?[>\]]", re.IGNORECASE)


def fill_roles(vocabulary: Vocabulary, model: TextModel | None) -> Iterator[Change | Finding]:
    """Yield what EOS, BOS and UNK need."""
    for role in ("eos", "bos", "unk"):
        if vocabulary.id(role) is not None:
            continue
        named = vocabulary.name(role) is not None
        candidates = _candidates(vocabulary, model, role, named)
        number = next((n for n in candidates if vocabulary.is_marker(n)), None)
        if number is not None:
            yield _assign(vocabulary, role, number)
        elif named:
            advice = "Add it with add_special_tokens, or choose a token that exists."
            yield warning(_fault(vocabulary, role), advice)
        elif role == "eos" and _needs_eos(vocabulary, model) and model and not model.ids(role):
            advice = "Generation cannot end by itself: add one with add_special_tokens."
            yield warning(_fault(vocabulary, role), advice)


def fill_pad(
    vocabulary: Vocabulary, model: TextModel | None, meaningful: set[int]
) -> Change | Finding | None:
    """Find a pad token among the existing ones, preferring one that means nothing else."""
    if vocabulary.id("pad") is not None:
        return None
    own = model.ids("pad") if model else []
    candidates = [*own, *_named_pads(vocabulary), *map(vocabulary.id, ("unk", "eos", "bos"))]
    usable = [n for n in candidates if n is not None and vocabulary.is_marker(n)]
    if not usable and (eos := vocabulary.id("eos")) is not None:
        usable = [eos]
    if not usable:
        seen = f"{_fault(vocabulary, 'pad')} No special token can stand in."
        return warning(seen, "Turn this setting on to add one.", "add_pad_token")
    # Labels are often masked by the pad id, and EOS is the worst token to lose that way.
    ends = {vocabulary.id("eos"), *(model.ids("eos") if model else ())}
    number = min(usable, key=lambda n: (n not in own, n in ends, n in meaningful))
    note = " It is also EOS, so mask padding by position, not by id." if number in ends else ""
    return _assign(vocabulary, "pad", number, note)


def own_pad(vocabulary: Vocabulary, meaningful: set[int]) -> tuple[str, Change] | None:
    """Return a token that is only for padding and the change that sets it, unless one is set."""
    pad = vocabulary.id("pad")
    if pad is not None and pad not in meaningful:
        return None
    spare = [vocabulary.tokens[n] for n in _named_pads(vocabulary) if n not in meaningful]
    wished = vocabulary.name("pad") if pad is None else None
    name = wished if wished and _PAD_NAME.fullmatch(wished) else spare[0] if spare else NEW_PAD
    if pad is not None and vocabulary.ids.get(name) == pad:
        return None
    make = partial(vocabulary.tokenizer.add_special_tokens, {"pad_token": name})
    return name, Change("The tokenizer had no token just for padding.", f"It is {name!r}.", make)


def meaningful_ids(vocabulary: Vocabulary, model: TextModel | None, markers: list[int]) -> set[int]:
    """Return the special ids that occur in real text, and so must be trained."""
    ids = {vocabulary.id(role) for role in ("eos", "bos", "unk", "sep", "cls", "mask")}
    return {n for n in ids if n is not None} | {*markers, *(model.ids("eos") if model else ())}


def _candidates(
    vocabulary: Vocabulary, model: TextModel | None, role: str, named: bool
) -> list[int]:
    usual = [vocabulary.ids[name] for name in _USUAL[role] if name in vocabulary.ids]
    if role == "unk":
        # A byte-level tokenizer needs no UNK, and its backend names none.
        backend = getattr(getattr(vocabulary.tokenizer, "backend_tokenizer", None), "model", None)
        own = vocabulary.ids.get(getattr(backend, "unk_token", None) or "")
        return [own] if own is not None else usual if named else []
    # A config's BOS id is no evidence that the model saw one: many repeat the EOS id there.
    if not named and (role == "bos" or not _needs_eos(vocabulary, model)):
        return []
    own_ids = model.ids(role) if model else []
    if role == "bos":
        own_ids = [n for n in own_ids if n != vocabulary.id("eos")]
    return [n for n in own_ids if n in usual] + own_ids + usual


def _needs_eos(vocabulary: Vocabulary, model: TextModel | None) -> bool:
    return vocabulary.id("sep") is None and (model is None or model.generation is not None)


def _named_pads(vocabulary: Vocabulary) -> list[int]:
    return sorted(number for name, number in vocabulary.ids.items() if _PAD_NAME.fullmatch(name))


def _assign(vocabulary: Vocabulary, role: str, number: int, note: str = "") -> Change:
    token = vocabulary.tokens[number]
    make = partial(setattr, vocabulary.tokenizer, f"{role}_token", token)
    return Change(_fault(vocabulary, role), f"It is now {token!r}.{note}", make)


def _fault(vocabulary: Vocabulary, role: str) -> str:
    label = role if role == "pad" else role.upper()
    if (name := vocabulary.name(role)) is None:
        return f"The tokenizer had no {label} token."
    return f"The {label} token {name!r} was not in the vocabulary."
