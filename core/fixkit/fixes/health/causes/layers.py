"""A layer whose input does not suit its weight, and ids that a tokenizer cannot decode."""

from __future__ import annotations

import collections

import torch
from torch import Tensor, nn

from fixkit.common.modules import unwrapped_name
from fixkit.common.nested import leaves
from fixkit.common.text import dtype_name
from fixkit.common.tracebacks import calls_of
from fixkit.fixes.health.findings import warning
from fixkit.report.finding import Finding

# How torch's errors spell each dtype.
_SPELLING = {
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_DECODERS = ("decode", "_decode", "batch_decode", "convert_ids_to_tokens")


def layer_input(error: BaseException, model: nn.Module) -> Finding | None:
    """Compare the input of the layer that raised with its weight."""
    call = next(calls_of(error, "_call_impl"), {})
    layer, given = call.get("self"), next(iter(call.get("args") or ()), None)
    weight = layer._parameters.get("weight") if isinstance(layer, nn.Module) else None
    if not isinstance(error, RuntimeError) or weight is None or not isinstance(given, Tensor):
        return None
    known = (name for name, module in model.named_modules() if module is layer)
    name = unwrapped_name(next(known, "")) or f"A {type(layer).__name__}"
    text = str(error).lower()
    if "device" in text and given.device != weight.device and not weight.is_meta:
        return _device(name, given, weight, model)
    if isinstance(layer, nn.Embedding):
        return _float_ids(name, given) if "indices" in text and given.is_floating_point() else None
    if "shapes cannot be multiplied" in text and isinstance(layer, nn.Linear):
        return _width(name, layer, given, weight)
    words = [_SPELLING.get(tensor.dtype, "?") for tensor in (given, weight)]
    is_named = "mixed dtype" in text or all(word in text for word in words)
    if is_named and given.dtype != weight.dtype and "?" not in words:
        return _dtype(name, given, weight, model)
    return None


def undecodable_ids(error: BaseException) -> Finding | None:
    """Explain -100, or logits, where a tokenizer takes token ids."""
    for call in calls_of(error, *_DECODERS):
        if not hasattr(call.get("self"), "convert_ids_to_tokens"):
            continue
        given: object = next(
            (call[key] for key in ("token_ids", "ids", "sequences") if key in call), []
        )
        for leaf in leaves(given):
            is_array = hasattr(leaf, "dtype") and hasattr(leaf, "any")
            if "float" in str(leaf.dtype if is_array else type(leaf)):
                seen = "The tokenizer was asked to decode floats, such as logits."
                done = "Decode their argmax(-1), or generate (predict_with_generate=True)."
                return warning("decoding", seen, done)
            if (leaf == -100).any() if is_array else leaf == -100:
                seen = (
                    "The tokenizer was asked to decode -100, which marks padding and is no token."
                )
                done = (
                    "Replace it first, in labels and in predictions: "
                    "np.where(ids != -100, ids, tokenizer.pad_token_id)."
                )
                return warning("decoding", seen, done)
    return None


def _device(name: str, given: Tensor, weight: Tensor, model: nn.Module) -> Finding:
    seen = f"{name} has its weight on {weight.device}, and its input is on {given.device}."
    if any(parameter.device == given.device for parameter in model.parameters()):
        done = f"Other layers are on {given.device}. Move this one there, or move its input."
    else:
        done = f"No part of the model is on {given.device}. Move the batch, or the model."
    return warning("device", seen, done)


def _float_ids(name: str, given: Tensor) -> Finding:
    if not given.numel():
        seen = f"{name} got a sample with no tokens, and a tensor of an empty list is a float's."
        return warning("float ids", seen, "Drop the empty texts from the data set.")
    seen = f"{name} looks up token ids, and got {dtype_name(given.dtype)} values."
    return warning("float ids", seen, "Keep ids as int64: cast only the batch's floats.")


def _width(name: str, layer: nn.Linear, given: Tensor, weight: Tensor) -> Finding | None:
    if given.shape[-1] != layer.in_features:
        seen = f"{name} takes {layer.in_features} features, and its input has {given.shape[-1]}."
        return warning("width", seen, f"Build it with in_features={given.shape[-1]}.")
    if weight.ndim == 2 and 1 in weight.shape and weight.dtype == torch.uint8:
        seen = f"{name} multiplies by packed 4-bit data, as if that were its weight."
        done = "Load the model with its quantization_config, or dequantize it before it is saved."
        return warning("width", seen, done)
    return None


def _dtype(name: str, given: Tensor, weight: Tensor, model: nn.Module) -> Finding:
    own, other = dtype_name(weight.dtype), dtype_name(given.dtype)
    counts = collections.Counter(p.dtype for p in model.parameters())
    seen = f"{name} has {own} weights, and its input is {other}"
    if not counts[given.dtype]:
        done = f"Cast that input with .to({weight.dtype})."
        return warning("dtype", f"{seen}, as no parameter of the model is.", done)
    half = next((d for d in (given.dtype, weight.dtype) if d.itemsize == 2), None)
    done = "Cast the model to one dtype"
    if half is not None and torch.float32 in (given.dtype, weight.dtype):
        done = f"Run the forward pass under torch.autocast with dtype={half}, or {done.lower()}"
    seen += f", like {counts[given.dtype]} of the model's {counts.total()} parameters."
    return warning("dtype", seen, f"{done}.")
