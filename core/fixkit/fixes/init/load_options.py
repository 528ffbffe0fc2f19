"""Options of ``from_pretrained`` that left a model other than the script asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from torch import nn

from fixkit.common.modules import is_offloaded
from fixkit.common.tensors import full_numel, is_bnb_quantized
from fixkit.common.text import listed, plural
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run

NO_OFFLOAD = "Load with no offload: raise max_memory, quantize the model, or shard it with FSDP."
_SETTING = "init.check_loads"


def check_options(run: Run) -> Iterator[Finding]:
    """Yield a warning for each option that did not do what it is passed for."""
    yield from _quantization(run.model)
    if run.training and not run.name:
        yield from _frozen_adapter(run.model)
        yield from _offloaded(run.model)


def _quantization(model: nn.Module) -> Iterator[Finding]:
    for module in model.modules():
        own = vars(module)
        bits = next((n for n in (4, 8) if own.get(f"is_loaded_in_{n}bit")), None)
        if bits is None or own.get("is_quantized") is False:  # dequantize() leaves the first flag.
            continue
        if not any(map(is_bnb_quantized, module.parameters())):
            seen = f"{bits}-bit quantization was asked for, and reached no layer."
        elif (share := _fused_share(module)) > 0.5:
            seen = f"{bits}-bit quantization left {share:.0%} of the weights out."
        else:
            continue
        left = max(_layers(module), key=lambda layer: sum(map(full_numel, layer.parameters(False))))
        done = (
            f"The weights in {type(left).__name__} take their full memory: transformers replaces "
            "only layers whose class is exactly nn.Linear or Conv1D, outside "
            "llm_int8_skip_modules. Plan for the full size, or use another quantization method."
        )
        yield Finding("init", "warning", seen, done, _SETTING, "quantization")


def _fused_share(model: nn.Module) -> float:
    """Return the share of the weights that is in stacks of matrices, as experts are."""
    fused = total = 0
    for tensor in model.parameters():
        shape = getattr(getattr(tensor, "quant_state", None), "shape", None)
        total += full_numel(tensor) if shape is None else shape.numel()
        fused += tensor.numel() if tensor.dim() == 3 else 0
    return fused / total


def _layers(model: nn.Module) -> list[nn.Module]:
    """Return the modules inside the numbered blocks, which leaves out embeddings and the head."""
    blocks = [m for name, m in model.named_modules() if any(map(str.isdigit, name.split(".")))]
    return blocks or list(model.modules())


def _frozen_adapter(model: nn.Module) -> Iterator[Finding]:
    found = (vars(m).get(name) for m in model.modules() for name in ("peft_config", "_peft_config"))
    configs = next(filter(None, found), None)
    if not isinstance(configs, Mapping):
        return
    trained = [name for name, tensor in model.named_parameters() if tensor.requires_grad]
    if all(getattr(config, "inference_mode", False) for config in configs.values()):
        if all(".modules_to_save." in name for name in trained):
            seen = f"The adapter {listed(configs)} was loaded with inference_mode, so it is frozen."
            done = "To train it, pass is_trainable=True to from_pretrained or load_adapter."
            yield Finding("init", "warning", seen, done, _SETTING, "frozen adapter")
    elif not trained:
        seen = f"The adapter {listed(configs)} was frozen after it was added."
        done = "Freeze the base, as prepare_model_for_kbit_training does, before get_peft_model."
        yield Finding("init", "warning", seen, done, _SETTING, "frozen adapter")


def _offloaded(model: nn.Module) -> Iterator[Finding]:
    held = {id(p) for m in model.modules() if is_offloaded(m) for p in m.parameters() if p.is_meta}
    if names := [n for n, p in model.named_parameters() if p.requires_grad and id(p) in held]:
        seen = (
            f"device_map offloaded {plural(len(names), 'trainable tensor')}, which no optimizer "
            f"can update: {listed(names, 2)}."
        )
        yield Finding("init", "warning", seen, NO_OFFLOAD, _SETTING, "offloaded")
