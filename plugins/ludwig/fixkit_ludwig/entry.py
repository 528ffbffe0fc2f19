"""The three ways in: ``fixkit.apply``, ``fixkit run`` and ``fixkit_ludwig.load``.

It imports nothing of Ludwig at its top, so that it can say what is wrong with any release.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from fixkit import ConfigError, Finding, FixkitError, Session, find_config_file, load_config
from fixkit_ludwig import releases, saved_config, seams
from fixkit_ludwig.patching import Detour

_FIXES = ("init", "tokenizer", "precision", "loss", "collate", "health")
_SAVED_CONFIG = "model_hyperparameters.json"

_construct = Detour("__init__")
_being_loaded: ContextVar[Session | None] = ContextVar("fixkit_ludwig_load", default=None)
_known: weakref.WeakSet[Any] = weakref.WeakSet()


def attach(model: Any, session: Session, *, fix_now: bool) -> None:
    """Attach to a ``LudwigModel``, or report why not."""
    if session.tokenizer is not None:
        raise FixkitError(
            "Ludwig loads the tokenizer from base_model, here and wherever the model is loaded. "
            "Save yours in that folder, and leave out tokenizer=."
        )
    if model not in _known:
        _read_section(model, session)
    _name_release(session)
    if (reason := _reason_to_leave(model)) is not None:
        session.report.add(*(Finding(fix, *reason, setting=fix) for fix in _FIXES))
        session.report.publish()
    else:
        from fixkit_ludwig.model import attach as attach_model

        attach_model(model, session, fix_now=fix_now)
    _known.add(model)
    session.adopt(model)


def patch_class(model_class: Any) -> None:
    """Under ``fixkit run``, attach to every ``LudwigModel`` as it is built or loaded."""
    construct, load = model_class.__init__, model_class.load

    @functools.wraps(construct)
    def construct_and_attach(model: Any, *args: Any, **kwargs: Any) -> None:
        _build(_being_loaded.get() or Session(), construct, model, *args, **kwargs)

    @functools.wraps(load)
    def load_and_attach(*args: Any, **kwargs: Any) -> Any:
        with _loading(_being_loaded.get() or Session()):
            return load(*args, **kwargs)

    model_class.__init__ = construct_and_attach
    model_class.load = staticmethod(load_and_attach)


def load_attached(model_class: Any, path: str, session: Session, options: Mapping[str, Any]) -> Any:
    """Load a model, attaching before Ludwig reads its weights."""
    path = os.path.expanduser(path)
    if "://" not in path and not os.path.isfile(os.path.join(path, _SAVED_CONFIG)):
        raise FixkitError(
            f"{path} holds no {_SAVED_CONFIG}, so it is not a saved Ludwig model. Name the folder "
            "'model' in the run's output directory."
        )
    with _loading(session), _construct.through(model_class, functools.partial(_build, session)):
        return model_class.load(path, **options)


def _build(session: Session, construct: Callable[..., None], model: Any, *a: Any, **k: Any) -> None:
    try:
        construct(model, *a, **k)
    except Exception:  # An old Ludwig rejects a config for an LLM, and does not say that it is old.
        _name_release(session)
        raise
    attach(model, session, fix_now=False)


@contextlib.contextmanager
def _loading(session: Session) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_being_loaded.reset, _being_loaded.set(session))
        if not seams.missing():
            stack.enter_context(saved_config.accepting_nulls(session))
        yield


def _name_release(session: Session) -> None:
    if not releases.is_supported(version := releases.installed()):
        seen = f"Ludwig {version} is not supported. Tested: {releases.TESTED}."
        session.report.add(Finding("ludwig", "warning", seen, releases.remedy()))
        session.report.publish()


def _read_section(model: Any, session: Session) -> None:
    """A ``fixkit:`` section of Ludwig's config goes after an argument, and before any file."""
    section = seams.written_config(model).get("fixkit")
    if section is None:
        return
    try:
        config = load_config(section)
    except ConfigError as error:
        raise ConfigError(f"In the fixkit section of Ludwig's config: {error}") from None
    if config == session.config:
        return
    ours = "the fixkit section of Ludwig's config"
    if session.config == load_config():
        session.config, session.report.settings = config, config.report
        if (file := find_config_file()) is None:
            return
        seen = f"fixkit uses {ours}, and not {file}."
    else:
        seen = f"fixkit uses the config that it was given, and not {ours}."
    session.report.add(Finding("config", "warning", seen, "Configs are not merged. Keep one."))


def _reason_to_leave(model: Any) -> tuple[Any, str, str] | None:
    if seams.model_type(model) != "llm":
        return "not_needed", "This Ludwig model's type is not llm.", "It is left as it is."
    if gone := seams.missing(model):
        seen = f"Ludwig {releases.installed()} lacks {gone[0]}, so this fix is off."
        return "warning", seen, f"Tested: {releases.TESTED}. {releases.remedy()}"
    return None
