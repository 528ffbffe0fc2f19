"""Every private or undocumented name of the ``Trainer`` that the plugin touches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from fixkit import Config, Finding
from fixkit_hf.columns import Unseen, needed_columns

TESTED = "transformers 4.53.3 and 5.27.1"
_COLUMN_SEAMS = ("_get_dataloader", "_set_signature_columns_if_needed", "_signature_columns")
SEAMS = {
    "_move_model_to_device": (["init"], "loading a meta model inside the constructor"),
    "_load_from_checkpoint": (["precision"], "rereading a checkpoint after a late upcast"),
    "call_model_init": (["init", "tokenizer", "precision", "loss"], "fixing model_init's model"),
    **dict.fromkeys(_COLUMN_SEAMS, (["collate"], "keeping text and mask columns")),
}


def moved(trainer: Any, config: Config) -> list[Finding]:
    """Return a warning for each private name that this release lacks, and each fix it serves."""
    return [
        Finding(
            fix, "warning", f"Trainer.{name} is gone, so {use} is off.", f"Tested: {TESTED}.", fix
        )
        for name, (fixes, use) in SEAMS.items()
        for fix in fixes
        if getattr(config, fix).enabled and not hasattr(trainer, name)
    ]


def before_moving_model(trainer_class: Any, callback: Callable[[Any, nn.Module], None]) -> None:
    """Call back where the constructor first needs the model's values, and a meta model raises."""
    if (move := getattr(trainer_class, "_move_model_to_device", None)) is None:
        return

    @functools.wraps(move)
    def call_back_and_move(trainer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        callback(trainer, model)
        return move(trainer, model, *args, **kwargs)

    trainer_class._move_model_to_device = call_back_and_move


def reload_checkpoint(trainer: Any, checkpoint: str | bool) -> None:
    """Read the weights of the checkpoint that ``train`` was given into the model again."""
    from transformers.trainer_utils import get_last_checkpoint

    folder = get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
    if hasattr(trainer, "_load_from_checkpoint"):
        trainer._load_from_checkpoint(folder)


def loader_with_columns(trainer: Any, get: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands around ``_get_dataloader``, which drops the columns that ``forward`` does not name."""
    wanted = trainer.args.remove_unused_columns and trainer._fixkit.session.config.collate.enabled
    if not (wanted and all(hasattr(trainer, name) for name in _COLUMN_SEAMS)):
        return get(*args, **kwargs)
    trainer._set_signature_columns_if_needed()
    kept, collator = trainer._signature_columns, trainer.data_collator
    extra = needed_columns(collator, args[0] if args else kwargs.get("dataset"), kept)
    if not extra:
        return get(*args, **kwargs)
    trainer._signature_columns, trainer.data_collator = [*kept, *extra], Unseen(collator, extra)
    try:
        return get(*args, **kwargs)
    finally:
        trainer._signature_columns, trainer.data_collator = kept, collator
