"""Event handlers for a ``Trainer``'s saves and resumes. ``TrainerHooks`` lists them.

``Trainer._save``, ``_load_from_checkpoint`` and ``_load_best_model`` are private. Were one gone,
its handler would never be called.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from transformers import PreTrainedModel

from fixkit import Finding, Run, Session
from fixkit.adapting import Method, safety_net, unwrap_model
from fixkit_hf import describe, peft_events
from fixkit_hf.overrides import unpatched_method

_EMPTY_ADAPTER = Finding(
    "checkpoint",
    "warning",
    "The trainer's saves will lack the adapter: torch.compile prefixes each key with _orig_mod, "
    "and PEFT then finds none of its tensors.",
    "Give the trainer the model uncompiled, and set torch_compile=True in its arguments.",
    "checkpoint",
    "compiled adapter",
)


def plan(trainer: Any) -> None:
    """Say how the trainer will save, unless a subclass decides that."""
    methods = [unpatched_method(trainer, n) for n in ("save_model", "_save") if hasattr(trainer, n)]
    if any(getattr(method, "__module__", None) != "transformers.trainer" for method in methods):
        return
    model, args, peft = unwrap_model(trainer.model), trainer.args, sys.modules.get("peft")
    if (peft and isinstance(model, peft.PeftModel)) or vars(model).get("_hf_peft_config_loaded"):
        writer = "adapter"  # Also for the save_model that follows training.
        if "_orig_mod" in trainer.model._modules and _saves_empty_adapter(trainer, model):
            trainer._fixkit.session.report.add(_EMPTY_ADAPTER)
            return
    elif args.save_strategy == "no":
        return
    elif isinstance(model, PreTrainedModel) or not getattr(args, "save_safetensors", True):
        writer = "state_dict"
    else:
        writer = "safetensors"
    _hooks(trainer).fixkit_plan_save(run=_describe(trainer), writer=writer)


def save_model(trainer: Any, save: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Check the folder once the trainer, or its subclass, has written all of it."""
    with peft_events.left_to_trainer():
        result = save(*args, **kwargs)
    folder = (args[0] if args else kwargs.get("output_dir")) or trainer.args.output_dir
    _hooks(trainer).fixkit_check_saved(run=_describe(trainer), checkpoint=folder)
    return result


def write_files(trainer: Any, write: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Offer the fixes a second try at a ``_save(output_dir, state_dict)`` that has failed."""
    try:
        return write(*args, **kwargs)
    except Exception as error:
        given = args[1] if len(args) > 1 else kwargs.get("state_dict")
        if not _hooks(trainer).fixkit_retry_save(
            run=_describe(trainer),
            error=error,
            state_dict=given,
            save=lambda state: write(*args[:1], **{**kwargs, "state_dict": state}),
        ):
            raise
    return None


def load_checkpoint(trainer: Any, load: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Check the weights as soon as they are read, before an optimizer or callback touches them."""
    result = load(*args, **kwargs)
    if (folder := args[0] if args else kwargs.get("resume_from_checkpoint")) is not None:
        _hooks(trainer).fixkit_check_restored(run=_describe(trainer), checkpoint=folder)
    return result


def load_best_model(trainer: Any, load: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Check ``load_best_model_at_end``, whose load leaves out keys as that of a resume does."""
    result = load(*args, **kwargs)
    if (run := _describe(trainer)).sharding != "deepspeed":
        folder = trainer.state.best_model_checkpoint
        _hooks(trainer).fixkit_check_restored(run=run, checkpoint=folder)
    return result


def _saves_empty_adapter(trainer: Any, model: Any) -> bool:
    """Ask PEFT what it finds under the keys of the compiled model, which the trainer hands it."""
    select = sys.modules["peft"].get_peft_model_state_dict
    can_ask = "save_embedding_layers" in inspect.signature(select).parameters
    if not (can_ask and trainer._fixkit.session.config.checkpoint.enabled):
        return False
    if _describe(trainer).sharding not in ("none", "ddp"):  # PEFT would gather the shards.
        return False
    state = dict(trainer.model.named_parameters(remove_duplicate=False))
    name, config = next(iter(model.peft_config.items()))
    if config.is_prompt_learning:  # PEFT would run the prompt encoder, and needs no key for it.
        return False
    with safety_net(trainer._fixkit.session.report.add, "checkpoint", "the check of the adapter"):
        try:
            return not select(model, state, name, save_embedding_layers=False)
        except KeyError:  # As it will in the save, for modules_to_save.
            return True
    return False


def _hooks(trainer: Any) -> Any:
    return trainer._fixkit.session.plugins.hook


def _describe(trainer: Any) -> Run:
    session: Session = trainer._fixkit.session
    optimizers = [] if trainer.optimizer is None else [trainer.optimizer]
    known = describe.of_accelerator(trainer.accelerator, optimizers)
    return session.describe(trainer.model, **known)
