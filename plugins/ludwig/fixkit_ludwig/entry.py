"""The three ways in: ``fixkit.apply``, ``fixkit run`` and ``fixkit_ludwig.load``.

It imports nothing of Ludwig at its top, so that it can say what is wrong with any release.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from fixkit import ConfigError, Finding, FixkitError, Session, load_config
from fixkit_ludwig import releases, seams
from fixkit_ludwig.patching import Detour

_FIXES = ("init", "tokenizer", "precision", "loss", "collate", "health")
_SAVED_CONFIG = "model_hyperparameters.json"
_NULL_ADAPTERS = Finding(
    "init",
    "fixed",
    "Ludwig's schema rejects the 'adapters: null' that Ludwig itself saved.",
    "It is read as no adapters.",
    "init",
)

_construct = Detour("__init__")
_check_schema = Detour("check_schema")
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
    if (reason := _reason_to_leave(model)) is not None:
        session.report.add(*(Finding(fix, *reason, setting=fix) for fix in _FIXES))
        session.report.publish()
    else:
        from fixkit_ludwig.model import attach as attach_model

        if not releases.is_supported(version := releases.installed()):
            seen = f"Ludwig {version} is not supported. Tested: {releases.TESTED}."
            done = f"The fixes are on, since what they touch is in place. {releases.remedy()}"
            session.report.add(Finding("ludwig", "warning", seen, done))
            session.report.publish()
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
    construct(model, *a, **k)
    attach(model, session, fix_now=False)


@contextlib.contextmanager
def _loading(session: Session) -> Iterator[None]:
    def check(stock: Callable[[Any], None], config: dict[str, Any]) -> None:
        if config.get("adapters", ...) is None and session.config.init.enabled:
            try:
                return stock(config)
            except Exception:  # If it has another fault, the second check raises that.
                stock({key: value for key, value in config.items() if key != "adapters"})
                return session.report.add(_NULL_ADAPTERS)
        return stock(config)

    with contextlib.ExitStack() as stack:
        stack.callback(_being_loaded.reset, _being_loaded.set(session))
        if not seams.missing():
            schema = importlib.import_module("ludwig.schema.model_types.base")
            stack.enter_context(_check_schema.through(schema, check))
        yield


def _read_section(model: Any, session: Session) -> None:
    """A ``fixkit:`` section of Ludwig's config goes before the config that fixkit finds itself."""
    section = seams.written_config(model).get("fixkit")
    if section is None or session.config != load_config():
        return
    try:
        session.config = load_config(section)
    except ConfigError as error:
        raise ConfigError(f"In the fixkit section of Ludwig's config: {error}") from None
    session.report.settings = session.config.report


def _reason_to_leave(model: Any) -> tuple[Any, str, str] | None:
    if seams.written_config(model).get("model_type") != "llm":
        return "not_needed", "This Ludwig model's type is not llm.", "It is left as it is."
    if gone := seams.missing():
        seen = f"Ludwig {releases.installed()} lacks {gone[0]}, so this fix is off."
        return "warning", seen, f"Tested: {releases.TESTED}. {releases.remedy()}"
    return None
