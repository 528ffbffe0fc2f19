"""Which transformers models give the same loss when their samples are padded on the right.

A model is not run to find out, since that would have to happen before every healthy run.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from fixkit.common.modules import is_peft_model, unwrap_model
from fixkit.common.user_code import is_known
from fixkit.fixes.collate.fields import MASK
from fixkit.fixes.collate.model_info import ModelInfo

ENCODERS = frozenset(
    {"albert", "bert", "camembert", "distilbert", "electra", "modernbert", "mpnet", "roberta"}
    | {"xlm-roberta"}
)
"""Model types that mix tokens only by masked attention. Others convolve or pool over padding."""

ENCODER_DECODERS = frozenset({"bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "umt5"})
DECODER_CLASSIFIERS = frozenset(
    {"gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "phi", "phi3", "qwen2", "qwen3"}
)
_NOT_CAUSAL = frozenset(
    {"big_bird", "bigbird_pegasus", "blt", "cpmant", "doge", "flaubert", "prophetnet", "reformer"}
    | {"xlm", "xlnet"}
)
"""Model types that generate, although later tokens or the length can change an earlier output."""

_ROUTING = ("output_router_logits", "expert_capacity")
_OWN_CODE = ("transformers.", "fixkit")


@dataclass(frozen=True)
class OwnLoss:
    """What is known of a transformers model whose own loss is trained.

    Attributes:
        per_token: Whether it needs one label for each of the ``input_ids``.
        pad_id: An id to pad with on the right. None unless that padding is known to be ignored.
        max_width: The longest batch for which that holds, if there is a limit.
    """

    per_token: bool
    pad_id: int | None
    max_width: int | None = None


def read_own_loss(model: nn.Module, info: ModelInfo) -> OwnLoss | None:
    """Describe the loss of ``model``. None if its code is not that of transformers."""
    model = unwrap_model(model)
    if is_peft_model(model):  # PEFT passes the batch on.
        model = model.get_base_model()  # type: ignore[operator]
    kinds = [kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")]
    code = [type(model).forward, *(vars(model).get(n) for n in ("forward", "_loss_function"))]
    if not kinds or not all(_is_stock(function) for function in code if function is not None):
        return None
    name, config = kinds[0].__name__, model.config
    text_config = getattr(config, "text_config", None) or config
    family = getattr(config, "model_type", "")
    masked = info.accepts(MASK)
    tags = name.endswith(("ForTokenClassification", "ForMaskedLM"))
    pad_id: int | None = info.pad_id
    if info.encoder_decoder:
        ignored = masked and family in ENCODER_DECODERS
        ignored &= name.endswith(("ForConditionalGeneration", "MTModel"))
    elif tags:
        ignored = masked and family in ENCODERS | DECODER_CLASSIFIERS
    elif info.causal:
        ignored = family not in _NOT_CAUSAL
    elif name.endswith("ForSequenceClassification"):
        ignored = masked and family in ENCODERS | DECODER_CLASSIFIERS
        if family in DECODER_CLASSIFIERS:  # It reads the last token that is not its pad id.
            pad_id = getattr(config, "pad_token_id", None)
            ignored &= pad_id is not None and 0 <= pad_id < (info.vocab_size or 0)
    else:  # Such as question answering, whose softmax runs over the padding.
        ignored = False
    ignored &= not any(getattr(text_config, key, None) for key in _ROUTING)
    ignored &= not any(map(_may_mix_tokens, model.modules()))
    per_token = not info.encoder_decoder and (tags or info.causal)
    return OwnLoss(per_token, pad_id if ignored else None, _fixed_rope_length(text_config))


def _may_mix_tokens(layer: nn.Module) -> bool:
    """A layer of the user's, such as a head that pools, may do anything with the padding."""
    is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm or not is_known(getattr(type(layer).forward, "__module__", None))


def _is_stock(function: Any) -> bool:
    function = inspect.unwrap(function)  # Accelerate wraps forward in autocast.
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", "")).startswith(_OWN_CODE)


def _fixed_rope_length(config: Any) -> int | None:
    """Return the length past which the rotary frequencies depend on the width of the batch."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    rope = rope if isinstance(rope, dict) else {}
    kind = rope.get("rope_type", rope.get("type"))
    if kind not in ("dynamic", "longrope"):
        return None
    name = "original_max_position_embeddings"
    original = (rope.get(name) or getattr(config, name, None)) if kind == "longrope" else None
    return int(original or config.max_position_embeddings)
