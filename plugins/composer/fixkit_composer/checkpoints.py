"""Tells the fixes what Composer saves and resumes. No event gets the state dict."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from composer import State
from composer.callbacks import CheckpointSaver

from fixkit import Run, Session
from fixkit.adapting import Method, Wrapped
from fixkit_composer import describe


def follow_resumes(session: Session, state: State) -> None:
    """Check each whole state that is loaded. ``load_weights_only`` is no resume."""
    Wrapped(state, "load_state_dict", functools.partial(_load, session, weakref.ref(state)))


def follow_saves(session: Session, state: State) -> None:
    """As training starts, check what will be saved, and then what is."""
    if any(isinstance(callback, CheckpointSaver) for callback in state.callbacks):
        session.plugins.hook.fixkit_plan_save(run=_describe(session, state), writer="state_dict")
        wrapper = functools.partial(_get_weights, session, weakref.ref(state))
        Wrapped(state, "get_model_state_dict", wrapper)


def _load(session: Session, reference: Any, load: Method, /, *args: Any, **kwargs: Any) -> Any:
    given = (args[0] if args else kwargs["state"]).get("model")
    weights = None if given is None else dict(given)  # The load may change the dict.
    result = load(*args, **kwargs)
    if weights is not None:
        run = _describe(session, reference())
        session.plugins.hook.fixkit_check_restored(run=run, checkpoint=weights)
    return result


def _get_weights(session: Session, reference: Any, get: Method, /) -> Any:
    weights = get()
    session.plugins.hook.fixkit_check_saved(run=_describe(session, reference()), checkpoint=weights)
    return weights


def _describe(session: Session, state: State) -> Run:
    return session.describe(state.model, **describe.run_fields(state))
