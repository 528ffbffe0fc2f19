"""``FixKit``, the algorithm through which Composer's events reach the timetable."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from composer import Algorithm, Event, Logger, State
from torch import nn

from fixkit import Report, Session, load_config
from fixkit_composer import facts
from fixkit_composer.timetable import MOMENTS, Timetable

_timetables: weakref.WeakKeyDictionary[State, Timetable] = weakref.WeakKeyDictionary()


class FixKit(Algorithm):  # type: ignore[misc, unused-ignore]
    """Turns the fixes on for a Composer ``Trainer``. Listing it twice equals listing it once.

    Args:
        config: The config's sections, as in ``FixKit(loss={"chunk_tokens": 512})``. With none, the
            config that the model was given before, or else the one that ``load_config`` finds.
    """

    def __init__(self, **config: Any) -> None:
        self._config = load_config(_plain(config)) if config else None
        self._session = Session(self._config)
        self._used = False

    @property
    def report(self) -> Report:
        """The findings of the newest trainer. A model that has a report already shares it."""
        return self._session.report

    def match(self, event: Event, state: State) -> bool:
        """Take the events of the timetable, unless another ``FixKit`` does."""
        ours = (each for each in state.algorithms if isinstance(each, FixKit))
        return event in MOMENTS and next(ours, self) is self

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Call the hooks that are due at ``event``."""
        if state not in _timetables:
            session = session_for(state.model, state.algorithms)
            _timetables[state] = Timetable(session, state)
        MOMENTS[event](_timetables[state], state)

    def __repr__(self) -> str:
        # Composer writes this into every checkpoint, and the config may hold a state dict.
        return "FixKit()"


def session_for(model: nn.Module, algorithms: Sequence[Algorithm]) -> Session:
    """Return the one session of a model and its algorithms. The last config that was given wins."""
    ours = [each for each in algorithms if isinstance(each, FixKit)]
    given = [each._config for each in ours if each._config is not None]
    session = facts.session_of(model) or (Session() if ours[0]._used else ours[0]._session)
    if given:
        session.config = given[-1]
        session.report.settings = session.config.report
    session.adopt(model)
    for each in ours:
        each._session, each._used = session, True
    return session


def _plain(value: Any) -> Any:
    """Turn OmegaConf's containers, which llm-foundry may pass, into dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value
