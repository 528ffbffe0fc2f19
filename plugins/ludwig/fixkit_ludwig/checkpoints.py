"""Tells the fixes what Ludwig saves and restores.

Its checkpoints during training hold every trainable tensor. The model that it saves at the end is
that of ``save_pretrained``.
"""

from __future__ import annotations

import os
from typing import Any

from fixkit_ludwig import peft_adapters


def plan(llm: Any) -> None:
    """Before training, have an adapter's contents checked."""
    if peft_adapters.is_peft_model(llm.model):
        _hooks(llm).fixkit_plan_save(run=llm._fixkit.describe(llm), writer="adapter")


def saved(llm: Any, save_path: str) -> None:
    """Have the weights that ``LLM.save`` has written checked."""
    folder = os.path.join(save_path, "model_weights")
    _hooks(llm).fixkit_check_saved(run=llm._fixkit.describe(llm), checkpoint=folder)


def restored(llm: Any, state_dict: Any) -> None:
    """Have the weights compared with a checkpoint: the one that is resumed, or the best one."""
    if not llm._fixkit.tuning_batch_size:  # That search undoes its steps with a checkpoint.
        _hooks(llm).fixkit_check_restored(run=llm._fixkit.describe(llm), checkpoint=state_dict)


def _hooks(llm: Any) -> Any:
    return llm._fixkit.session.plugins.hook
