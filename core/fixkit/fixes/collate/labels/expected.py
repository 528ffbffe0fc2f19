"""What a transformers model needs of its ids and labels. It is read, and the model is not run."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from fixkit.fixes.collate.fields import LABELS
from fixkit.fixes.collate.model_info import first_position, named_arguments, text_tokenizer
from fixkit.fixes.collate.own_loss import ENCODER_DECODERS

Task = Literal["", "causal", "masked", "seq2seq", "tags", "classes"]

_POSITION_TABLE = re.compile(r"(^|\.)(wpe|position_embeddings|embed_positions|positions_embed)$")
_POSITION_BUFFERS = ("codegen", "ctrl", "gptj")
_CAUSAL_LOSSES = (None, "ForCausalLM", "ForConditionalGeneration")
_TASKS: dict[str, Task] = {
    "ForMaskedLM": "masked",
    "ForTokenClassification": "tags",
    "ForSequenceClassification": "classes",
}


@dataclass(frozen=True)
class Expected:
    """What a model's ``forward`` takes. A limit is None where it is not certain.

    Attributes:
        name: The model's class.
        task: What its loss makes of ``labels``. Only a ``causal`` one shifts them.
        masks_loss: Whether the loss leaves out what the attention mask does.
        vocab_size: The number of ids that it embeds.
        classes: The number of values that a label may have.
        positions: The longest sample that it can embed. Rotary and relative positions have no end.
        other_ids: Ids past the embeddings that it replaces, or that the tokenizer fix adds to them.
    """

    name: str
    task: Task
    masks_loss: bool
    vocab_size: int | None
    classes: int | None
    positions: int | None
    other_ids: frozenset[int]


def read_expected(model: nn.Module, tokenizer: Any = None) -> Expected | None:
    """Describe the transformers class that ``model`` is or extends. None if there is none."""
    kind = next((k for k in type(model).__mro__ if k.__module__.startswith("transformers.")), None)
    config: Any = getattr(model, "config", None)
    code = getattr(inspect.unwrap(getattr(kind, "forward", print)), "__code__", None)
    if kind is None or config is None or code is None:
        return None
    task = _task(model, kind.__name__, code) if LABELS in named_arguments(model) else ""
    # A multimodal model has ids for images, and may have further embeddings.
    is_text = not any(hasattr(config, f"{part}_config") for part in ("text", "vision", "audio"))
    vocab_size = _entries(model, "get_input_embeddings", "num_embeddings") if is_text else None
    classes = _entries(model, "get_output_embeddings", "out_features") if task else None
    if task in ("tags", "classes"):
        is_single = getattr(config, "problem_type", None) in (None, "single_label_classification")
        count = config.num_labels  # A script that swaps the head may leave this as it was.
        is_known = count > 1 and getattr(model, "num_labels", count) == count
        classes = count if is_single and is_known else None
    added: dict[str, int] = getattr(text_tokenizer(tokenizer), "get_added_vocab", dict)()
    return Expected(
        name=kind.__name__,
        task=task,
        masks_loss=bool({"shift_attention_mask", "active_loss"} & set(code.co_varnames)),
        vocab_size=vocab_size,
        classes=classes,
        positions=_positions(model, config) if is_text else None,
        other_ids=frozenset(n for n in added.values() if n >= (vocab_size or classes or 0)),
    )


def _task(model: Any, name: str, code: Any) -> Task:
    if task := next((task for end, task in _TASKS.items() if name.endswith(end)), None):
        return task
    if not getattr(model, "can_generate", bool)():
        return ""
    if getattr(model.config, "is_encoder_decoder", False):
        return "seq2seq" if model.config.model_type in {*ENCODER_DECODERS, "whisper"} else ""
    # With a second decoder, as in BLIP-2 and CSM, the labels need not belong to input_ids.
    if any(variable.endswith("decoder_input_ids") for variable in code.co_varnames):
        return ""
    # Some decoders, such as BART's and XLNet, take labels that are shifted already.
    if "shift_logits" in code.co_varnames:
        return "causal"
    shares_loss = getattr(model, "loss_type", None) in _CAUSAL_LOSSES
    return "causal" if shares_loss and "loss_function" in code.co_names else ""


def _entries(model: nn.Module, getter: str, size: str) -> int | None:
    """Return the size of the input or output embeddings. A subclass may look ids up elsewhere."""
    try:
        layer = getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None
    layer = getattr(layer, "original_module", getattr(layer, "base_layer", layer))  # Under PEFT.
    is_plain = type(layer) in (nn.Embedding, nn.Linear) or "Scaled" in type(layer).__name__
    return getattr(layer, size, None) if is_plain else None


def _positions(model: nn.Module, config: Any) -> int | None:
    size = getattr(config, "max_position_embeddings", None)
    is_absolute = getattr(config, "position_embedding_type", None) in (None, "absolute")
    if not isinstance(size, int) or not is_absolute or config.model_type == "tapas":
        return None
    has_table = any(
        isinstance(layer, nn.Embedding)
        and _POSITION_TABLE.search(name)
        and 0 <= layer.num_embeddings - size <= 2  # OPT's and BART's begin at 2.
        and not hasattr(layer, "make_weight")  # FSMT's grows.
        for name, layer in model.named_modules()
    )
    if has_table or config.model_type in _POSITION_BUFFERS:
        return size - first_position(model)
    return None
