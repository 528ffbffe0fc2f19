"""The hooks, in the order in which they fire. Adapters decide when; fixes do the work.

A hook can be called many times for one model, and must then change nothing more. A plugin whose
config section is ``false`` is left out of the hooks in ``fixkit.stages``, and gets the others.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import torch
    from torch import nn

    from fixkit.common.conversion import Conversion
    from fixkit.config.section import Section
    from fixkit.report.finding import Finding
    from fixkit.run import Run
    from fixkit.steps import StepWatcher

hookspec = pluggy.HookspecMarker("fixkit")
hookimpl = pluggy.HookimplMarker("fixkit")

CollateFn = Callable[[Any], Any]


@hookspec
def fixkit_add_config() -> Mapping[str, type[Section]] | None:
    """Name the plugin's config section, best as its entry point is named."""


@hookspec
def fixkit_validate(run: Run) -> None:
    """Raise ``FixkitError`` if a fix could not be applied. Called first, even for a fix
    that is off, so that nothing is half-applied.
    """


@hookspec
def fixkit_load_weights(run: Run) -> None:
    """Load the model's weights. Called before it is moved, wrapped or resumed."""


@hookspec
def fixkit_normalize_tokenizer(run: Run) -> None:
    """Make tokenizer and model agree. Called once the weights are there, before any batch."""


@hookspec
def fixkit_set_precision(run: Run) -> None:
    """Choose the dtypes of the parameters. Called before DDP, and before a checkpoint is read."""


@hookspec
def fixkit_chunk_loss(run: Run) -> None:
    """Make the model's loss memory-safe. Called before the first forward pass."""


@hookspec
def fixkit_fix_model(run: Run) -> None:
    """Apply a fix of another kind. Called after ``fixkit_chunk_loss``, whatever is turned off."""


@hookspec(firstresult=True)
def fixkit_wrap_collator(run: Run, collate_fn: CollateFn) -> CollateFn | None:
    """Return a picklable replacement for a loader's ``collate_fn``. Called for each loader."""


@hookspec
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    """Return a watcher of the training steps. Called even for a fix that is off.

    Called as training starts: the model is wrapped, the optimizers exist, a checkpoint is read.
    """


@hookspec
def fixkit_check_health(run: Run) -> StepWatcher | None:
    """Return a watcher that checks the first steps. It is called after those of the fixes."""


@hookspec
def fixkit_plan_save(run: Run, writer: str) -> None:
    """Check what the trainer is going to save. Called on every rank as training starts.

    ``writer`` is ``state_dict``, ``safetensors`` for a state dict that goes to that library as it
    is, or ``adapter`` for PEFT's ``save_pretrained``.
    """


@hookspec(firstresult=True)
def fixkit_retry_save(
    run: Run, error: Exception, state_dict: Mapping[str, Any] | None, save: Callable[[Any], object]
) -> bool | None:
    """A save has failed on this rank. Return True after ``save(another_state_dict)`` has worked.

    ``state_dict`` is None for the model's own.
    """


@hookspec
def fixkit_check_saved(run: Run, checkpoint: Any) -> None:
    """Check a folder that has been written, or a state dict that is about to be."""


@hookspec
def fixkit_check_restored(run: Run, checkpoint: Any) -> None:
    """Check the model against the folder or state dict that was just loaded back into it."""


@hookspec
def fixkit_explain_error(run: Run, error: BaseException) -> Finding | None:
    """Return a warning with the cause of ``error`` and its remedy, if the run's objects show it.

    Called as the error leaves the run, perhaps on one rank alone. It must change nothing. One
    with ``trylast=True`` is asked only if no other has found a cause.
    """


@hookspec(firstresult=True)
def fixkit_adapt(target: object, session: Any) -> bool | None:
    """If ``target`` belongs to this adapter's framework, attach to it and return True.

    ``session`` is the ``fixkit.Session`` through which the adapter then calls the other hooks.
    """


@hookspec
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]] | None:
    """Under ``fixkit run``, name modules and the function that patches each once it is imported."""


@hookspec
def fixkit_list_frameworks() -> Mapping[str, str] | None:
    """Name the distributions that an adapter serves, each with the versions that it supports.

    Versions are PEP 440 specifiers, joined by ``or``: ``{"ludwig": "==0.10.* or ==0.17.*"}``.
    Called by ``fixkit doctor``. It must not import the framework.
    """


@hookspec(firstresult=True)
def fixkit_build_model(
    source: str, dtype: torch.dtype | None, lora_rank: int | None, checkpointing: bool
) -> nn.Module | None:
    """Build the model that ``source`` names on the meta device, from its config alone.

    ``dtype`` None stands for the one in which it would load. Called by ``fixkit plan`` and
    ``fixkit doctor``, which pass ``input_ids`` and ``labels`` to it.
    """


@hookspec(firstresult=True)
def fixkit_convert_weights(model: nn.Module, keys: Collection[str]) -> Sequence[Conversion] | None:
    """If the model's library renames or fuses a checkpoint's ``keys`` as it loads, say how.

    ``model`` is a meta-device replica. Each conversion gets a function that reads a key, and
    returns tensors by the model's names. It is first tried on meta tensors. Only installed plugins
    are asked.
    """


@hookspec(firstresult=True)
def fixkit_load_tokenizer(source: str) -> Any:
    """Return the tokenizer of the model that ``source`` names. Called by ``fixkit doctor``."""
