"""``FixKit``, the algorithm that passes Composer's events on to ``TrainerHooks``."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from composer import Algorithm, Event, Logger, State
from torch import nn

from fixkit import Report, Session, load_config
from fixkit_composer import describe
from fixkit_composer.trainer_hooks import TrainerHooks

_hooks: weakref.WeakKeyDictionary[State, TrainerHooks] = weakref.WeakKeyDictionary()
_attached: weakref.WeakKeyDictionary[State, list[FixKit]] = weakref.WeakKeyDictionary()


class FixKit(Algorithm):  # type: ignore[misc, unused-ignore]
    """Turns the fixes on for a Composer ``Trainer``. Listing it twice equals listing it once.

    Args:
        config: The config's sections, as in ``FixKit(loss={"chunk_tokens": 512})``. With none, the
            config that the model was given before, or else the one that ``load_config`` finds.
    """

    def __init__(self, **config: Any) -> None:
        # Users' pickles hold these three attribute names.
        self._config = load_config(_to_builtins(config)) if config else None
        self._session = Session(self._config)
        self._used = False

    @property
    def report(self) -> Report:
        """The findings of the newest trainer. A model that has a report already shares it."""
        return self._session.report

    def match(self, event: Event, state: State) -> bool:
        """Take the events that have a handler, unless an earlier ``FixKit`` in the list does."""
        first = next(iter(fixkits_in(state.algorithms)), self)
        return hasattr(TrainerHooks, event.value) and first is self

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Call the handler of ``event``."""
        attached = _attached.setdefault(state, [])
        if new := [each for each in fixkits_in(state.algorithms) if each not in attached]:
            session = share_session(state.model, new)
            attached += new
            if state not in _hooks:
                _hooks[state] = TrainerHooks(session, state)
        getattr(_hooks[state], event.value)(state)

    def __repr__(self) -> str:
        # Composer writes this into every checkpoint, and the config may hold a state dict.
        return "FixKit()"


def fixkits_in(algorithms: Iterable[Algorithm]) -> list[FixKit]:
    """Return the ``FixKit`` objects among a trainer's algorithms."""
    return [each for each in algorithms if isinstance(each, FixKit)]


def share_session(model: nn.Module, fixkits: Sequence[FixKit]) -> Session:
    """Give a model and its algorithms one session, and return it. The config given last wins."""
    given = next((each._config for each in reversed(fixkits) if each._config is not None), None)
    first = fixkits[0]
    session = describe.session_of(model) or (Session(given) if first._used else first._session)
    if given is not None:
        session.config = given
    session.adopt(model)
    for each in fixkits:
        each._session, each._used = session, True
    return session


def _to_builtins(value: Any) -> Any:
    """Turn OmegaConf's containers, which llm-foundry may pass, into dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _to_builtins(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_to_builtins(item) for item in value]
    return value
