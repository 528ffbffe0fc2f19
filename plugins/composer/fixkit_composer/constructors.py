"""The patches of ``fixkit run``. Both constructors can fail before Composer's first event."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from composer import Trainer
from composer.models import HuggingFaceModel
from composer.utils import dist, ensure_tuple
from torch import nn

from fixkit import Session
from fixkit.adapting import on_meta
from fixkit_composer import facts
from fixkit_composer.algorithm import FixKit, session_for


def patch_classes() -> None:
    """Patch Composer's classes for good."""
    _before_constructing(Trainer, _add_algorithm)
    _before_constructing(HuggingFaceModel, _cover_added_tokens)


def _add_algorithm(arguments: dict[str, Any]) -> None:
    algorithms = list(ensure_tuple(arguments.get("algorithms")))
    if not any(isinstance(algorithm, FixKit) for algorithm in algorithms):
        algorithms.insert(0, FixKit())
    arguments["algorithms"] = algorithms

    model = arguments["model"]
    if not isinstance(model, nn.Module) or facts.asks_for_fsdp(arguments.get("parallelism_config")):
        return
    if on_meta(model):
        session = session_for(model, algorithms)  # The move to the device would raise.
        session.fix(session.describe(model, rank=dist.get_global_rank()), "init")


def _cover_added_tokens(arguments: dict[str, Any]) -> None:
    model, tokenizer = arguments["model"], arguments.get("tokenizer")
    if tokenizer is None or arguments.get("allow_embedding_resizing"):
        return
    if getattr(model.config, "vocab_size", len(tokenizer)) < len(tokenizer):
        session = Session.of(model) or Session()
        run = session.describe(model, tokenizer=tokenizer, rank=dist.get_global_rank())
        # The weights come first: once the embeddings have grown, they no longer fit.
        is_teacher = not on_meta(model) and not any(p.requires_grad for p in model.parameters())
        loads = session.config.init.weights is not None and not is_teacher
        session.fix(run, *["init"] if loads else [], "tokenizer")
        session.adopt(arguments["self"])


def _before_constructing(cls: Any, prepare: Callable[[dict[str, Any]], None]) -> None:
    """Let ``prepare`` read and change the constructor's arguments, by name."""
    construct = cls.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def prepare_and_construct(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        prepare(bound.arguments)
        construct(*bound.args, **bound.kwargs)

    cls.__init__ = prepare_and_construct
