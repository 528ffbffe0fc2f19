"""Builds a model from its config, and loads its tokenizer. No weights, no remote code."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers.pytorch_utils import Conv1D

from fixkit import FixkitError

_RELEASE = Version(transformers.__version__).release
_LOADS_IN_STORED_DTYPE = _RELEASE >= (5,)
_TOKENIZER_FILE = re.compile(r"token|vocab|tekken|\.model$")


def build_model(
    source: str, dtype: torch.dtype | None, lora_rank: int | None, checkpointing: bool
) -> nn.Module:
    """Return the language model of a hub id, a folder or a config file, on the meta device."""
    with _explaining(f"Cannot read a model config from {source}"):
        config = transformers.AutoConfig.from_pretrained(_located(source), trust_remote_code=False)
    factory = _factory(config, source)
    if dtype is None:
        stored = getattr(config, "dtype", None) if _LOADS_IN_STORED_DTYPE else None
        dtype = stored if isinstance(stored, torch.dtype) else torch.float32
    options: dict[str, Any] = {"dtype" if _LOADS_IN_STORED_DTYPE else "torch_dtype": dtype}
    if _RELEASE >= (4, 36):  # A config can name an attention kernel on the hub, which is code.
        options["attn_implementation"] = None
    with _explaining(f"Cannot build the model of {source}"), torch.device("meta"):
        model = factory.from_config(config, trust_remote_code=False, **options)
        getattr(model.config, "get_text_config", lambda: model.config)().use_cache = False
        if (4, 36) <= _RELEASE < (4, 38):  # The shapes in its mask code depend on the padding.
            _wrap_forward(model, lambda f, *a, attention_mask=None, **k: f(*a, **k))
        if checkpointing:
            _enable_checkpointing(model)
        built: nn.Module = model if lora_rank is None else _with_lora(model, lora_rank)
    return built.train()


def load_tokenizer(source: str) -> Any:
    """Return the tokenizer that is saved beside the model's config."""
    place = _located(source)
    if os.path.isfile(place):
        place = os.path.dirname(place) or "."
    absent = FixkitError(f"{source} has no tokenizer files. Save the tokenizer with the model.")
    if os.path.isdir(place) and not any(map(_TOKENIZER_FILE.search, os.listdir(place))):
        raise absent
    with _explaining(f"Cannot load a tokenizer from {source}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    # Where there are no files, transformers 5 makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise absent
    return tokenizer


def _located(source: str) -> str:
    if not source.strip():
        raise FixkitError("The model's name is empty. Give a hub id, a folder or a config.json.")
    path = os.path.expanduser(source)
    is_path = path.startswith((".", os.sep)) or path.endswith(".json") or path.count("/") > 1
    if is_path and not os.path.exists(path):
        raise FixkitError(f"{path} does not exist. Give a hub id, a folder or a config.json.")
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "config.json")):
        raise FixkitError(f"{path} has no config.json. For an adapter, name its base model.")
    return path


def _factory(config: Any, source: str) -> Any:
    kind = type(config)
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    # BERT-like models have a causal class too, for the configs that make them decoders.
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0):
        return transformers.AutoModelForMaskedLM
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise FixkitError(
        f"{source} is a {config.model_type} model. Name a causal, masked or sequence-to-sequence "
        "language model."
    )


def _enable_checkpointing(model: Any) -> None:
    if _RELEASE < (4, 35):  # It is always reentrant, which needs an input with a gradient.
        model.gradient_checkpointing_enable()
        _wrap_forward(model.get_input_embeddings(), lambda f, *a, **k: f(*a, **k).requires_grad_())
        return
    enable = getattr(model, "activation_checkpointing_enable", None)  # Its newer name.
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Wrap it in a subclass, since the copy of a model that is traced has no hooks."""
    kind = type(module)
    forward = functools.wraps(kind.forward)(lambda *a, **k: wrapper(kind.forward, *a, **k))
    module.__class__ = type(kind.__name__, (kind,), {"forward": forward})


def _with_lora(model: Any, rank: int) -> Any:
    if importlib.util.find_spec("peft") is None:
        raise FixkitError("Adding LoRA needs peft. Run `pip install peft`.")
    peft = importlib.import_module("peft")
    targets: str | list[str] = "all-linear"
    if Version(peft.__version__).release < (0, 8):
        head, kinds = model.get_output_embeddings(), (nn.Linear, Conv1D)
        targets = [n for n, m in model.named_modules() if isinstance(m, kinds) and m is not head]
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except FixkitError:
        raise
    except Exception as error:  # A bad file or name reaches us as any of a dozen types.
        if "trust_remote_code" in str(error):
            raise FixkitError(
                f"{what}: it needs code from its repository, which fixkit never runs. Name a "
                "model of the same shape whose architecture is in transformers."
            ) from error
        cause = " ".join(str(error).strip().split("\n\n")[0].split())[:400].rstrip(".")
        raise FixkitError(
            f"{what}: {cause or type(error).__name__}. Check the name or the file, and that "
            f"transformers {transformers.__version__} knows this architecture."
        ) from error
