"""Chooses one session when fixkit was turned on in several ways at once.

The config that was given last wins. One that was found in a file counts only if none was given.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fixkit import Config, Session

_model_configs: weakref.WeakKeyDictionary[Session, tuple[Config, int]] = weakref.WeakKeyDictionary()
"""For each session of a model, the config that ``fixkit.apply`` gave it, and when."""


@dataclass
class Request:
    """One way in which fixkit was turned on. A pickled ``FixKit`` holds one.

    Attributes:
        session: None for an entry point, which has no config or report of its own.
        made_at: When the user asked, by a clock that spawned workers share. 0 is long ago.
        applied: Whether it comes from ``fixkit.apply``, and not from a callback.
    """

    session: Session | None
    made_at: int = 0
    applied: bool = False

    def __post_init__(self) -> None:
        if self.session is not None:
            self.session.report.relay()  # Workers can reach only one that was made before them.

    @classmethod
    def from_callback(cls, session: Session) -> Request:
        """Return the request of a ``FixKit`` that is being built."""
        return cls(session, time.time_ns())

    @classmethod
    def from_apply(cls, session: Session) -> Request:
        """Return the request of a ``fixkit.apply`` on a ``Trainer`` or a ``Fabric``."""
        return cls(session, time.time_ns(), applied=True)

    @classmethod
    def from_model(cls, session: Session | None) -> Request:
        """Return the request of a model that has ``session``, from ``apply`` or an earlier run."""
        if session is None:
            return cls(None)
        config, made_at = _model_configs.get(session, (None, 0))
        return cls(session, made_at if config is session.config else 0, applied=True)


class Requester:
    """Base of ``FixKit``, for the modules that it imports to recognise it by."""

    _request: Request


def requests_among(callbacks: Iterable[object]) -> list[Request]:
    """Return what the ``FixKit`` callbacks ask for."""
    return [callback._request for callback in callbacks if isinstance(callback, Requester)]


def record_model_config(session: Session) -> None:
    """Note the time if ``fixkit.apply`` has just given a model a new config."""
    if session not in _model_configs or _model_configs[session][0] is not session.config:
        _model_configs[session] = session.config, time.time_ns()


def renew(requests: Iterable[Request], new: Request) -> bool:
    """Bring the request for the same session up to date. Return whether there was one."""
    for request in requests:
        if request.session is new.session:
            request.made_at = max(request.made_at, new.made_at)
            return True
    return False


def choose(requests: Sequence[Request], model: Request) -> Session:
    """Return the session of the run, given the trainer's requests and the model's."""
    sessions = [request.session for request in (*requests, model) if request.session]
    chosen = _given_last([model, *requests]) or model.session or next(iter(sessions), None)
    chosen = chosen or Session()
    # The model keeps this session, and the config of its next trainer will be the newer one.
    _model_configs.setdefault(chosen, (chosen.config, 0))
    for session in sessions:
        if chosen.tokenizer is None:
            chosen.tokenizer = session.tokenizer
    if model.session and any(request.session is model.session for request in requests):
        chosen.report.add(*(f for f in model.session.report.findings if f.status == "fixed"))
    return chosen


def share_findings(session: Session, requests: Sequence[Request]) -> None:
    """Copy the findings into every report that the user may hold, in the parent process too."""
    findings = session.report.findings
    for other in {session, *(request.session for request in requests if request.session)}:
        send = other.report.relay()
        for finding in findings:
            send(finding)
    session.report.collect()  # A worker reads back what it sent: now, before any of it is outdated.


def _given_last(requests: Sequence[Request]) -> Session | None:
    given = [request for request in requests if request.session and request.session.config_given]
    # Among callbacks the order of the list counts, as among Composer's algorithms.
    callbacks = [request for request in given if not request.applied]
    rivals = [request for request in given if request.applied or request is callbacks[-1]]
    return sorted(rivals, key=lambda request: request.made_at)[-1].session if rivals else None
