"""The class patches of ``fixkit run``. Both constructors can fail before Composer's first event."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import wrapt
from composer import Trainer
from composer.models import HuggingFaceModel
from composer.utils import dist, ensure_tuple
from torch import nn

from fixkit import Session
from fixkit.adapting import is_trainable, on_meta
from fixkit_composer import describe
from fixkit_composer.algorithm import FixKit, fixkits_in, share_session


def patch_classes() -> None:
    """Patch Composer's classes for the rest of this process."""
    _call_before_init(Trainer, before_trainer)
    _retry_refused_vocabulary(HuggingFaceModel)
    for method in ("__init__", "predict", "save_checkpoint"):  # TrainerHooks has fit and eval.
        wrapt.wrap_function_wrapper(Trainer, method, _explain_errors)


def before_trainer(arguments: dict[str, Any]) -> None:
    """Add ``FixKit``, and load a meta model that the trainer would fail to move to its device."""
    algorithms = list(ensure_tuple(arguments.get("algorithms")))
    if not fixkits_in(algorithms):
        algorithms.insert(0, FixKit())
    arguments["algorithms"] = algorithms

    model, uses_fsdp = arguments["model"], describe.uses_fsdp(arguments.get("parallelism_config"))
    if isinstance(model, nn.Module) and not uses_fsdp and on_meta(model):
        session = share_session(model, fixkits_in(algorithms))
        session.fix(session.describe(model, rank=dist.get_global_rank()), "init")


def _retry_refused_vocabulary(cls: Any) -> None:
    """The constructor goes first, since it may resize the embeddings itself."""
    signature = inspect.signature(cls.__init__)

    def wrapper(init: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        arguments = signature.bind(instance, *args, **kwargs).arguments
        model, tokenizer = arguments["model"], arguments.get("tokenizer")
        try:
            return init(*args, **kwargs)
        except ValueError:
            size = 0 if tokenizer is None else len(tokenizer)
            if getattr(model.config, "vocab_size", size) >= size:
                raise
        _grow_embeddings(instance, model, tokenizer)
        return init(*args, **kwargs)

    wrapt.wrap_function_wrapper(cls, "__init__", wrapper)


def _grow_embeddings(instance: Any, model: Any, tokenizer: Any) -> None:
    session = Session.of(model) or Session()
    # init.weights must be loaded now, since it will not fit the resized embeddings. With
    # nothing to load, the init fix waits for the trainer, which knows more about the run.
    is_teacher = not on_meta(model) and not is_trainable(model)
    loads_now = session.config.init.weights is not None and not is_teacher
    run = session.describe(
        model,
        tokenizer=tokenizer,
        needs=["tokenizer.grow_embeddings"],
        rank=dist.get_global_rank(),
        called_again=[] if loads_now else ["init"],
    )
    run.config = _for_inner_model(run.config)
    session.fix(run, "init", "tokenizer")
    session.adopt(instance)


def _explain_errors(method: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception as error:
        state = getattr(trainer, "state", None)
        if state is not None and (session := describe.session_of(state.model)) is not None:
            session.explain(
                error, lambda: session.describe(state.model, **describe.run_fields(state))
            )
        raise


def _for_inner_model(config: Any) -> Any:
    """``init.module`` starts at the ``HuggingFaceModel``, which keeps this model as ``model``."""
    first, _, rest = (config.init.module or "").partition(".")
    if first != "model":
        return config
    init = config.init.model_copy(update={"module": rest or None})
    return config.model_copy(update={"init": init})


def _call_before_init(cls: Any, handler: Callable[[dict[str, Any]], None]) -> None:
    """Let ``handler`` read and change the constructor's arguments, by name."""
    signature = inspect.signature(cls.__init__)

    def wrapper(init: Any, instance: Any, args: Any, kwargs: Any) -> None:
        bound = signature.bind(instance, *args, **kwargs)
        handler(bound.arguments)
        init(*bound.args[1:], **bound.kwargs)

    wrapt.wrap_function_wrapper(cls, "__init__", wrapper)
