"""Attaches to a ``LudwigModel``, for ``fixkit.apply``, ``fixkit run`` and ``fixkit_ludwig.load``.

It imports nothing of Ludwig at its top, so that it can say what is wrong with any release.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import wrapt

from fixkit import ConfigError, Finding, FixkitError, Session, find_config_file, load_config
from fixkit_ludwig import loading, modes, private_api, releases
from fixkit_ludwig.patching import ScopedPatch

_FIXES = ("init", "tokenizer", "precision", "loss", "collate", "health")
_SAVED_CONFIG = "model_hyperparameters.json"

_init = ScopedPatch("__init__")
_being_loaded: ContextVar[Session | None] = ContextVar("fixkit_ludwig_load", default=None)
_attached: weakref.WeakSet[Any] = weakref.WeakSet()


def attach(model: Any, session: Session, *, fix_now: bool) -> None:
    """Attach to a ``LudwigModel``, or report why not."""
    if session.tokenizer is not None:
        raise FixkitError(
            "Ludwig loads the tokenizer from base_model, here and wherever the model is loaded. "
            "Save yours in that folder, and leave out tokenizer=."
        )
    saved_keys = {} if model in _attached else _read_section(model, session)
    _warn_if_unsupported(session)
    if (reason := _skip_reason(model)) is not None:
        session.report.add(*(Finding(fix, *reason, setting=fix) for fix in _FIXES))
        session.report.publish()
    else:
        from fixkit_ludwig.api_hooks import install

        install(model, session, saved_keys, fix_now=fix_now)
    _attached.add(model)
    session.adopt(model)


def patch_class(model_class: Any) -> None:
    """Under ``fixkit run``, attach to every ``LudwigModel`` as it is built or loaded."""

    def on_init(init: Any, model: Any, args: Any, kwargs: Any) -> None:
        with _attaching(model, _being_loaded.get() or Session()):
            init(*args, **kwargs)

    def on_load(load: Any, _: Any, args: Any, kwargs: Any) -> Any:
        folder = args[0] if args else kwargs.get("model_dir", "")
        with _loading(_being_loaded.get() or Session(), os.fspath(folder)):
            return load(*args, **kwargs)

    wrapt.wrap_function_wrapper(model_class, "__init__", on_init)
    wrapt.wrap_function_wrapper(model_class, "load", on_load)


def load_attached(model_class: Any, path: str, session: Session, options: Mapping[str, Any]) -> Any:
    """Load a model, attaching before Ludwig reads its weights."""
    path = os.path.expanduser(path)
    if "://" not in path and not os.path.isfile(os.path.join(path, _SAVED_CONFIG)):
        raise FixkitError(
            f"{path} holds no {_SAVED_CONFIG}, so it is not a saved Ludwig model. Name the folder "
            "'model' in the run's output directory."
        )

    def on_init(init: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        with _attaching(model, session):
            init(model, *args, **kwargs)

    with _loading(session, path), _init.apply(model_class, on_init):
        return model_class.load(path, **options)


@contextlib.contextmanager
def _attaching(model: Any, session: Session) -> Iterator[None]:
    """Attach to the model that the block constructs."""
    try:
        yield
    except Exception:  # An old Ludwig rejects a config for an LLM, and does not say that it is old.
        _warn_if_unsupported(session)
        raise
    attach(model, session, fix_now=False)


@contextlib.contextmanager
def _loading(session: Session, folder: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_being_loaded.reset, _being_loaded.set(session))
        if not private_api.missing():
            modes.use_saved_keys(session, folder)
            stack.enter_context(loading.accepting_nulls(session))
        yield


def _warn_if_unsupported(session: Session) -> None:
    if not releases.is_supported(version := releases.installed()):
        seen = f"Ludwig {version} is not supported. Tested: {releases.TESTED}."
        session.report.add(Finding("ludwig", "warning", seen, releases.remedy(), topic="release"))
        session.report.publish()


def _read_section(model: Any, session: Session) -> dict[str, Any]:
    """Use the ``fixkit:`` section of Ludwig's config, unless a config was given after it.

    Return those of its keys that are in force, and that a saved model keeps.
    """
    section = private_api.user_config(model).get("fixkit")
    if section is None:
        return {}
    try:
        config = load_config(section)
    except ConfigError as error:
        raise ConfigError(f"In the fixkit section of Ludwig's config: {error}") from None
    ours, differs = "the fixkit section of Ludwig's config", config != session.config
    saved_keys = {} if differs and session.config_given else modes.keys_to_save(section)
    if session.config_given:
        seen, topic = f"fixkit uses the config that it was given, and not {ours}.", "unused section"
    else:
        session.config = config
        if (file := find_config_file()) is None:
            return saved_keys
        seen, topic = f"fixkit uses {ours}, and not {file}.", "unused file"
    if differs:
        done = "Configs are not merged. Keep one."
        session.report.add(Finding("config", "warning", seen, done, topic=topic))
    return saved_keys


def _skip_reason(model: Any) -> tuple[Any, str, str] | None:
    if private_api.model_type(model) != "llm":
        return "not_needed", "This Ludwig model's type is not llm.", "It is left as it is."
    if absent := private_api.missing(model):
        seen = f"Ludwig {releases.installed()} lacks {absent[0]}, so this fix is off."
        return "warning", seen, f"Tested: {releases.TESTED}. {releases.remedy()}"
    return None
