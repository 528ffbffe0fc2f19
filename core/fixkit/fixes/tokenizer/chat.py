"""What a chat template does with special tokens, found by rendering one exchange."""

from dataclasses import dataclass, field
from typing import Any

from fixkit.fixes.tokenizer.outcome import warning
from fixkit.fixes.tokenizer.vocabulary import Vocabulary
from fixkit.report.finding import Finding

_QUESTION, _ANSWER = "question", "fixkit answer"


@dataclass(frozen=True)
class Chat:
    """The special tokens of a chat template.

    Attributes:
        markers: The ids of the added tokens that it writes.
        end_of_turn: The id with which it ends the assistant's turn, if that is a special token.
        findings: What is wrong with it.
    """

    markers: list[int] = field(default_factory=list)
    end_of_turn: int | None = None
    findings: list[Finding] = field(default_factory=list)


def read_chat(vocabulary: Vocabulary, holder: object) -> Chat:
    """Inspect the template of ``holder``, which is the tokenizer or the processor around it."""
    tokenizer = vocabulary.tokenizer
    template = getattr(holder, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    if isinstance(template, dict):
        template = template.get("default")
    if not template:
        return Chat()
    text = _render(vocabulary, template)
    if text is None:
        seen = "The chat template does not render a plain question and answer."
        return Chat(findings=[warning(seen, "Its special tokens were not checked.")])

    ids = tokenizer.encode(text, add_special_tokens=False)
    markers = [n for n in dict.fromkeys(ids) if n in vocabulary.added and vocabulary.is_marker(n)]
    before, _, after = text.rpartition(_ANSWER)
    closers = [n for n in markers if after.lstrip().startswith(vocabulary.tokens[n])]
    # A template with no closing token may go straight on to open the next turn.
    closers = [n for n in closers if not before.startswith(vocabulary.tokens[n])]
    return Chat(markers, closers[0] if closers else None, _double_bos(vocabulary, text, ids))


def _render(vocabulary: Vocabulary, template: str) -> str | None:
    for parts in (False, True):  # The templates of multimodal models want a list of parts.
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if parts else text}
            for role, text in (("user", _QUESTION), ("assistant", _ANSWER))
        ]
        try:
            text = vocabulary.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False
            )
        except Exception:  # A template is the user's code. The caller reports it.
            continue
        if _ANSWER in text:
            return str(text)
    return None


def _double_bos(vocabulary: Vocabulary, text: str, plain: list[int]) -> list[Finding]:
    bos = vocabulary.id("bos")
    if plain[:2] == [bos, bos] or vocabulary.tokenizer.encode(text)[:2] != [bos, bos]:
        return []
    seen = "The chat template and the tokenizer both add BOS, so rendered text gets two."
    advice = "Batches keep one. To generate, tokenize rendered text with add_special_tokens=False."
    return [warning(seen, advice)]
