"""Every private or undocumented name of transformers and Accelerate that the plugin touches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import wrapt
from torch import nn
from torch.utils.data import DataLoader

from fixkit import Config, Finding
from fixkit.adapting import Method
from fixkit_hf.columns import DropColumns, needed_columns

TESTED = "transformers 4.31.0, 4.36.2, 4.53.3 and 5.27.1"
_COLUMN_NAMES = ("_set_signature_columns_if_needed", "_signature_columns")
TRAINER_NAMES = {
    "_move_model_to_device": (["init"], "loading a meta model inside the constructor"),
    "_load_from_checkpoint": (["precision"], "rereading a checkpoint after a late upcast"),
    "call_model_init": (["init", "tokenizer", "precision", "loss"], "fixing model_init's model"),
    **dict.fromkeys(_COLUMN_NAMES, (["collate"], "keeping text and mask columns")),
}


def missing(trainer: Any, config: Config) -> list[Finding]:
    """Return a warning for each private name that this release lacks, and each fix it serves."""
    done = f"Tested: {TESTED}."
    return [
        Finding(fix, "warning", f"Trainer.{name} is gone, so {use} is off.", done, fix, topic=name)
        for name, (fixes, use) in TRAINER_NAMES.items()
        for fix in fixes
        if getattr(config, fix).enabled and not hasattr(trainer, name)
    ]


@functools.cache
def counts_tokens() -> bool:
    """Whether the loop fetches each update's microbatches at once, as it does from 4.46."""
    from transformers.trainer import Trainer

    return hasattr(Trainer, "get_batch_samples")


def before_moving_model(trainer_class: Any, callback: Callable[[Any, nn.Module], None]) -> None:
    """Call back where the constructor first needs the model's values, and a meta model raises."""

    def call_back_and_move(move: Method, trainer: Any, args: Any, kwargs: Any) -> Any:
        callback(trainer, args[0] if args else kwargs["model"])
        return move(*args, **kwargs)

    if hasattr(trainer_class, "_move_model_to_device"):
        wrapt.wrap_function_wrapper(trainer_class, "_move_model_to_device", call_back_and_move)


def reload_checkpoint(trainer: Any, checkpoint: str | bool) -> None:
    """Read the weights of the checkpoint that ``train`` was given into the model again."""
    from transformers.trainer_utils import get_last_checkpoint

    folder = get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
    if hasattr(trainer, "_load_from_checkpoint"):
        trainer._load_from_checkpoint(folder)


def loader_with_columns(trainer: Any, dataset: Any, get: Callable[[], Any]) -> Any:
    """Return ``get()``, which drops the columns of ``dataset`` that ``forward`` does not name."""
    if not (trainer.args.remove_unused_columns and all(hasattr(trainer, n) for n in _COLUMN_NAMES)):
        return get()
    if not trainer._fixkit.session.config.collate.enabled:  # Only that fix reads them.
        return get()
    trainer._set_signature_columns_if_needed()
    kept, collator = trainer._signature_columns, trainer.data_collator
    report = trainer._fixkit.session.report
    extra = needed_columns(trainer, dataset, kept, report.policy)
    if not extra:
        return get()
    trainer._signature_columns, trainer.data_collator = (
        [*kept, *extra],
        DropColumns(collator, extra, report.relay()),
    )
    try:
        return get()
    finally:
        trainer._signature_columns, trainer.data_collator = kept, collator


def keeping_columns(
    trainer: Any, get: Method, dataset: Any, /, *args: Any, **kwargs: Any
) -> Method:
    """Return the call of a ``get_*_dataloader``. Until 4.52 each drops the columns itself."""
    call = functools.partial(get, *args, **kwargs)
    if (
        hasattr(trainer, "_get_dataloader")
        or getattr(get, "__module__", "") != "transformers.trainer"
    ):
        return call
    given = next((each for each in (*args, *kwargs.values()) if each is not None), dataset)
    dataset = dataset[given] if isinstance(given, str) else given
    return functools.partial(loader_with_columns, trainer, dataset, call)


def inner_loader(loader: object) -> object:
    """Return the loader whose ``collate_fn`` counts: a prepared one ignores its own."""
    if any(kind.__module__.startswith("accelerate.") for kind in type(loader).__mro__):
        # Accelerate does not document the attribute, so it is found by its type.
        for held in vars(loader).values():
            if isinstance(held, DataLoader):
                return inner_loader(held)
    return loader
