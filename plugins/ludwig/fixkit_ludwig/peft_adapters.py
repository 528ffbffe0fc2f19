"""Keeps Ludwig from losing the trained weights of a PEFT adapter."""

from __future__ import annotations

import sys
from typing import Any


def are_configured(config: Any) -> bool:
    """Whether Ludwig will load a saved model of this config as an adapter on ``base_model``.

    It does so for a merged model too: the adapter is saved beside the merged weights, and Ludwig
    reads only the adapter.
    """
    return bool(config.adapter or getattr(config, "adapters", None))


def is_peft_model(model: Any) -> bool:
    """Whether ``model`` is in PEFT's wrapper, which Ludwig keeps after a merge."""
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def are_merged(model: Any) -> bool:
    """Whether an adapter has been merged into the weights of ``model``."""
    if not is_peft_model(model):
        return False
    tuners = sys.modules["peft.tuners.tuners_utils"]
    has_layers = any(isinstance(module, tuners.BaseTunerLayer) for module in model.modules())
    return isinstance(model.base_model, tuners.BaseTuner) and not has_layers


def unfreeze(model: Any) -> None:
    """Make the adapter that ``model`` has trainable. PEFT loads one frozen."""
    saved: set[int] = set()
    for name in model.active_adapters:
        model.peft_config[name].inference_mode = False
        tensors = sys.modules["peft"].get_peft_model_state_dict(
            model, adapter_name=name, save_embedding_layers=False
        )
        saved.update(tensor.data_ptr() for tensor in tensors.values())
    model.base_model.set_adapter(model.active_adapters)
    for parameter in model.parameters():  # Such as the base's biases, if the adapter trains them.
        if parameter.data_ptr() in saved:
            parameter.requires_grad_()
