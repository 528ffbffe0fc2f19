"""What collation reads from a tokenizer, a model and a collator. It pickles without them."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import nn

from fixkit.common.collators import CollatorWrapper
from fixkit.common.modules import is_peft_model, is_trainable, unwrap_model
from fixkit.fixes.collate.fields import IDS
from fixkit.fixes.collate.pickle_compat import RenamedAttributes

_TOKENIZER_NAMES = ("tokenizer", "processor")


@dataclass(frozen=True)
class ModelInfo(RenamedAttributes):
    """What collation needs to know about a model and its tokenizer.

    Attributes:
        pad_id: The id to pad tokens with: the declared one, else an EOS, else 0.
        eos_ids: Every id that ends a text.
        pads_left: Whether the tokenizer asks for padding on the left.
        vocab_size: The number of ids that the model embeds, if it says.
        forward_args: The arguments that ``forward`` names. None without a model.
        causal: Whether the model is known to be a causal language model.
        encoder_decoder: Whether the labels belong to a decoder, and not to ``input_ids``.
        masked_lm: Whether the collator says that it draws masked-LM labels.
        encoder_only: Whether the model, or else the tokenizer, is an encoder like BERT.
        bos_id: The BOS that the tokenizer puts before every text, if it does.
        max_positions: The context length that the model, or else the tokenizer, declares.
    """

    pad_id: int = 0
    eos_ids: frozenset[int] = frozenset()
    pads_left: bool = False
    vocab_size: int | None = None
    forward_args: frozenset[str] | None = None
    causal: bool = False
    encoder_decoder: bool = False
    masked_lm: bool = False
    encoder_only: bool = False
    bos_id: int | None = None
    max_positions: int | None = None

    def accepts(self, key: str) -> bool:
        """Whether ``key`` may be added to a batch. ``**kwargs`` does not count."""
        return self.forward_args is None or key in self.forward_args


def read_model_info(
    tokenizer: Any, model: nn.Module | None, collate_fn: object = None
) -> ModelInfo:
    """Read a ``ModelInfo``. Ids come from the collator, then the tokenizer, then the configs."""
    collators = list(nested_collators(collate_fn))
    held = [getattr(layer, name, None) for layer in collators for name in _TOKENIZER_NAMES]
    tokenizers = [text_tokenizer(found) for found in (*held, tokenizer) if found is not None]
    model = None if model is None else innermost(model)
    forward_args = None if model is None else named_arguments(model)
    if model is not None and collate_fn is not None and (inner := inner_model(model)) is not None:
        # A module such as a LightningModule, whose step passes the batch to the model inside it.
        forward_args = (
            forward_args if forward_args and IDS in forward_args else named_arguments(inner)
        )
        model = inner
    config = getattr(model, "config", None)
    configs = [config, getattr(config, "text_config", None)]
    sources = [*collators, *tokenizers, *configs, getattr(model, "generation_config", None)]

    vocab_size = next(_ids(configs, "vocab_size"), None)
    eos_ids = list(_ids(sources, "eos_token_id"))
    pad_ids = [*_ids(sources, "pad_token_id"), *eos_ids]
    encoder_decoder = getattr(config, "is_encoder_decoder", False) is True
    can_generate = getattr(model, "can_generate", None)
    if callable(can_generate):
        encoder_only = not can_generate() and not encoder_decoder
    else:
        encoder_only = bool(tokenizers) and _is_encoder_tokenizer(tokenizers[0])
    return ModelInfo(
        pad_id=next((pad for pad in pad_ids if vocab_size is None or pad < vocab_size), 0),
        eos_ids=frozenset(eos_ids),
        pads_left=bool(tokenizers) and is_left_padding(tokenizers[0]),
        vocab_size=vocab_size,
        forward_args=forward_args,
        causal=callable(can_generate) and bool(can_generate()) and not encoder_decoder,
        encoder_decoder=encoder_decoder,
        masked_lm=any(getattr(layer, "mlm", False) is True for layer in collators),
        encoder_only=encoder_only,
        bos_id=_added_bos(tokenizers[0]) if tokenizers else None,
        max_positions=_max_positions(model, configs, tokenizers),
    )


def text_tokenizer(tokenizer: Any) -> Any:
    """Return the tokenizer that a processor holds, or the tokenizer itself."""
    inner = getattr(tokenizer, "tokenizer", None)
    return inner if hasattr(inner, "pad_token_id") else tokenizer


def is_left_padding(tokenizer: Any) -> bool:
    """Whether a tokenizer, or the one in a processor, asks for padding on the left."""
    return getattr(text_tokenizer(tokenizer), "padding_side", None) == "left"


def nested_collators(collate_fn: object) -> Iterator[object]:
    """Yield a collator, then each collator that it wraps."""
    seen: set[int] = set()
    while collate_fn is not None and id(collate_fn) not in seen:
        seen.add(id(collate_fn))
        yield collate_fn
        if isinstance(collate_fn, CollatorWrapper):
            collate_fn = collate_fn.__wrapped__
            continue
        names = ("collate_fn", "data_collator", "collator", "func", "__self__")
        inner = (getattr(collate_fn, name, None) for name in names)
        collate_fn = next((found for found in inner if found is not None), None)


def _ids(sources: list[Any], name: str) -> Iterator[int]:
    for source in sources:
        value = getattr(source, name, None)
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Integral) and int(item) >= 0:
                yield int(item)


def _is_encoder_tokenizer(tokenizer: Any) -> bool:
    """Whether a tokenizer has a mask token, ends texts with SEP, and has no chat template."""
    mask, sep, eos = (list(_ids([tokenizer], f"{r}_token_id")) for r in ("mask", "sep", "eos"))
    return bool(mask and sep and eos in ([], sep) and not getattr(tokenizer, "chat_template", None))


def _added_bos(tokenizer: Any) -> int | None:
    bos = next(_ids([tokenizer], "bos_token_id"), None)
    if bos is None:
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    try:
        # Calling a fast tokenizer would reset the padding and truncation of its backend.
        ids = tokenizer.encode("") if backend is None else backend.encode("").ids
    except Exception:  # Any object may be passed as a tokenizer.
        return None
    return bos if bos in ids else None


def first_position(model: nn.Module) -> int:
    """Return the position id of a text's first token. RoBERTa's is its pad id plus one."""
    for name, module in model.named_modules():
        pad = getattr(module, "padding_idx", None)
        if isinstance(module, nn.Embedding) and "position" in name and pad is not None:
            return int(pad) + 1
    return 0


def _max_positions(
    model: nn.Module | None, configs: list[Any], tokenizers: list[Any]
) -> int | None:
    size = next(_ids(configs, "max_position_embeddings"), None)
    if model is not None and size:
        return size - first_position(model)
    # A tokenizer that knows of no limit gives a huge number.
    return next((n for n in _ids(tokenizers, "model_max_length") if 0 < n < 10**9), None)


def named_arguments(model: nn.Module) -> frozenset[str]:
    """Return the parameter names of ``model.forward``, without ``*args`` and ``**kwargs``."""
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return frozenset()
    return frozenset(
        p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    )


def inner_model(module: nn.Module) -> nn.Module | None:
    """Return the transformers model inside a module that is not one, preferably a trainable one."""
    models = [m for m in module.modules() if hasattr(type(m), "get_input_embeddings")]
    models = [model for model in models if hasattr(model, "config")]
    if not models or models[0] is module:
        return None
    return next(filter(is_trainable, models), models[0])


def innermost(model: nn.Module) -> nn.Module:
    """Return the model under PEFT, and under wrappers that only forward their arguments."""
    model = unwrap_model(model)
    children = list(model.children())
    inner = None
    if is_peft_model(model):
        inner = model.get_base_model()  # type: ignore[operator]
    if inner is None and len(children) == 1 and not named_arguments(model):
        inner = children[0]
    return innermost(inner) if isinstance(inner, nn.Module) and inner is not model else model
