"""Sets missing EOS, BOS, UNK and pad tokens, and finds the special tokens of a chat template."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from fixkit.common.chat_template import ASSISTANT, ChatTemplate
from fixkit.errors import FixkitError
from fixkit.fixes.tokenizer.change import Change, warning
from fixkit.fixes.tokenizer.model import TextModel
from fixkit.fixes.tokenizer.vocabulary import Vocabulary
from fixkit.report.finding import Finding

NEW_PAD = "<|pad|>"

_COMMON_NAMES = {
    "eos": ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>"),
    "unk": ("<unk>", "[UNK]"),
}
_PAD_NAME = re.compile(r"[<\[]\|?(pad|padding|pad_token|\w+_pad_id)\|?[>\]]", re.IGNORECASE)

_EXCHANGE = [
    {"role": "user", "content": "question"},
    {"role": ASSISTANT, "content": "fixkit answer"},
]


def fill_eos_bos_unk(vocabulary: Vocabulary, model: TextModel | None) -> Iterator[Change | Finding]:
    """Yield a change or a warning for each of EOS, BOS and UNK that is missing."""
    for role in ("eos", "bos", "unk"):
        if vocabulary.id(role) is not None:
            continue
        named = vocabulary.name(role) is not None
        candidates = _candidates(vocabulary, model, role, named)
        number = next((n for n in candidates if vocabulary.is_control_token(n)), None)
        if number is not None:
            yield _assign(vocabulary, role, number)
        elif named:
            advice = "Add it with add_special_tokens, or choose a token that exists."
            yield warning(_problem(vocabulary, role), advice, topic=f"missing {role}")
        elif role == "eos" and _needs_eos(vocabulary, model) and model and not model.ids(role):
            advice = "Generation cannot end by itself: add one with add_special_tokens."
            yield warning(_problem(vocabulary, role), advice, topic=f"missing {role}")


def fill_pad(
    vocabulary: Vocabulary, model: TextModel | None, text_ids: set[int]
) -> Change | Finding | None:
    """Return the change that sets a missing pad token, or a warning if none can be used."""
    if vocabulary.id("pad") is not None:
        return None
    if (number := choose_pad(vocabulary, model, text_ids)) is None:
        seen = f"{_problem(vocabulary, 'pad')} No existing special token can be used."
        return warning(seen, "Turn this setting on to add one.", "add_pad_token")
    return use_as_pad(vocabulary, model, number)


def use_as_pad(vocabulary: Vocabulary, model: TextModel | None, number: int) -> Change:
    """Return the change that makes an existing token the pad token."""
    is_eos = number in (vocabulary.id("eos"), *(model.ids("eos") if model else ()))
    note = " It is also EOS, so mask padding by position, not by id." if is_eos else ""
    return _assign(vocabulary, "pad", number, note)


def choose_pad(
    vocabulary: Vocabulary, model: TextModel | None, text_ids: set[int], below: float = math.inf
) -> int | None:
    """Find a pad token among the ids ``below`` a limit, preferably one that is never in text."""
    own = model.ids("pad") if model else []
    candidates = [*own, *_named_pads(vocabulary), *map(vocabulary.id, ("unk", "eos", "bos"))]
    usable = [n for n in candidates if n is not None and vocabulary.is_control_token(n)]
    usable = [n for n in usable if n < below]
    if not usable and (eos := vocabulary.id("eos")) is not None:
        usable = [eos]
    # Labels are often masked by the pad id, and EOS is the worst token to lose that way.
    ends = {vocabulary.id("eos"), *(model.ids("eos") if model else ())}
    return min(usable, key=lambda n: (n not in own, n in ends, n in text_ids), default=None)


def dedicated_pad(vocabulary: Vocabulary, text_ids: set[int]) -> tuple[str, Change] | None:
    """Return a dedicated pad token and the change that sets it. None if there already is one."""
    pad = vocabulary.id("pad")
    if pad is not None and pad not in text_ids:
        return None
    spare = [vocabulary.tokens[n] for n in _named_pads(vocabulary) if n not in text_ids]
    requested = vocabulary.name("pad") if pad is None else None
    name = requested if requested and _PAD_NAME.fullmatch(requested) else [*spare, NEW_PAD][0]
    if pad is not None and vocabulary.ids.get(name) == pad:
        return None
    apply = partial(vocabulary.tokenizer.add_special_tokens, {"pad_token": name})
    return name, Change("The tokenizer had no token just for padding.", f"It is {name!r}.", apply)


def special_ids_in_text(
    vocabulary: Vocabulary, model: TextModel | None, template_ids: list[int]
) -> set[int]:
    """Return the special ids that occur in real text, and so must be trained."""
    ids = {vocabulary.id(role) for role in ("eos", "bos", "unk", "sep", "cls", "mask")}
    return {n for n in ids if n is not None} | {*template_ids, *(model.ids("eos") if model else ())}


def _candidates(
    vocabulary: Vocabulary, model: TextModel | None, role: str, named: bool
) -> list[int]:
    usual = [vocabulary.ids[name] for name in _COMMON_NAMES[role] if name in vocabulary.ids]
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
    apply = partial(setattr, vocabulary.tokenizer, f"{role}_token", token)
    return Change(_problem(vocabulary, role), f"It is now {token!r}.{note}", apply)


def _problem(vocabulary: Vocabulary, role: str) -> str:
    label = role if role == "pad" else role.upper()
    if (name := vocabulary.name(role)) is None:
        return f"The tokenizer had no {label} token."
    return f"The {label} token {name!r} was not in the vocabulary."


@dataclass(frozen=True)
class TemplateInfo:
    """What this fix reads from a chat template.

    Attributes:
        template: The template, if there is one that renders.
        template_ids: The ids of the added tokens that it writes.
        findings: What is wrong with it.
    """

    template: ChatTemplate | None = None
    template_ids: list[int] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def read_template(vocabulary: Vocabulary, processor: object) -> TemplateInfo:
    """Inspect the template of ``processor``, which is the tokenizer or the processor around it."""
    tokenizer = vocabulary.tokenizer
    source = getattr(processor, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    if isinstance(source, dict):
        source = source.get("default")
    if not source:
        return TemplateInfo()
    with _backend_settings_kept(tokenizer):
        return _inspect(vocabulary, ChatTemplate(tokenizer, {"chat_template": source}))


@contextlib.contextmanager
def _backend_settings_kept(tokenizer: object) -> Iterator[None]:
    """Each call of a fast tokenizer resets its backend's padding and truncation. They are saved."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    settings = {name: getattr(backend, name, None) for name in ("padding", "truncation")}
    try:
        yield
    finally:
        for name, setting in settings.items():
            if setting is not None:
                getattr(backend, f"enable_{name}")(**setting)


def _inspect(vocabulary: Vocabulary, template: ChatTemplate) -> TemplateInfo:
    tokenizer = vocabulary.tokenizer
    try:
        template.end_of_turn_id(())  # Raises unless the answer is written out.
        text = template.render(_EXCHANGE)
    except FixkitError:
        seen = "The chat template does not render a plain question and answer."
        advice = "Its special tokens were not checked."
        return TemplateInfo(findings=[warning(seen, advice, topic="chat template")])
    ids = tokenizer.encode(text, add_special_tokens=False)
    template_ids = [
        n for n in dict.fromkeys(ids) if n in vocabulary.added and vocabulary.is_control_token(n)
    ]
    return TemplateInfo(template, template_ids, _double_bos(vocabulary, text, ids))


def end_of_turn_id(vocabulary: Vocabulary, model: TextModel, chat: TemplateInfo) -> int | None:
    """Return the special token with which the chat template ends the assistant's turn."""
    if chat.template is None:
        return None
    eos_ids = [n for n in (vocabulary.id("eos"), *model.ids("eos")) if n is not None]
    with _backend_settings_kept(vocabulary.tokenizer):
        number = chat.template.end_of_turn_id(eos_ids)
    return number if number is not None and vocabulary.is_control_token(number) else None


def _double_bos(vocabulary: Vocabulary, text: str, plain: list[int]) -> list[Finding]:
    bos = vocabulary.id("bos")
    if plain[:2] == [bos, bos] or vocabulary.tokenizer.encode(text)[:2] != [bos, bos]:
        return []
    seen = "The chat template and the tokenizer both add BOS, so rendered text gets two."
    advice = "Tokenize rendered text with add_special_tokens=False."
    return [warning(seen, advice, topic="double bos")]
