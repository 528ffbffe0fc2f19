"""Every private name of transformers that the plugin touches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def before_moving_model(trainer_class: Any, callback: Callable[[Any, nn.Module], None]) -> None:
    """Call back where the constructor first needs the model's values, and a meta model raises."""
    move = trainer_class._move_model_to_device

    @functools.wraps(move)
    def call_back_and_move(trainer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        callback(trainer, model)
        return move(trainer, model, *args, **kwargs)

    trainer_class._move_model_to_device = call_back_and_move


def reload_checkpoint(trainer: Any, checkpoint: str | bool) -> None:
    """Read the weights of the checkpoint that ``train`` was given into the model again."""
    from transformers.trainer_utils import get_last_checkpoint

    folder = get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
    trainer._load_from_checkpoint(folder)
