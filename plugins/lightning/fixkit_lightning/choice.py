"""Chooses one session when fixkit was turned on in several ways at once.

As in Composer, a config that the trainer was given wins over the model's, the last callback's over
an earlier one's, and one that was found in a file counts only if none was given. A model keeps
the config of its last run until a trainer brings another. A ``LightningModule``'s own config hides
that of the model inside it, and a ``Fabric`` chooses when its first model is set up.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fixkit import Session


@dataclass
class Request:
    """One way in which fixkit was turned on. A pickled ``FixKit`` holds one.

    Attributes:
        session: None for an entry point, which has no config or report of its own.
        is_callback: Whether it comes from a ``FixKit`` of the user's, not from ``fixkit.apply``.
    """

    session: Session | None
    is_callback: bool = False

    def __post_init__(self) -> None:
        if self.session is not None:
            self.session.report.relay()  # Workers can reach only one that was made before them.


class Requester:
    """Base of ``FixKit``, for the modules that it imports to recognise it by."""

    _request: Request


def requests_among(callbacks: Iterable[object]) -> list[Request]:
    """Return what the ``FixKit`` callbacks ask for."""
    return [callback._request for callback in callbacks if isinstance(callback, Requester)]


def is_among(request: Request, requests: Iterable[Request]) -> bool:
    """Whether one of ``requests`` is for the same session."""
    return any(other.session is request.session for other in requests)


def choose(requests: Sequence[Request], model: Request) -> Session:
    """Return the session of the run, given the trainer's requests and the model's.

    That of ``fixkit.apply(trainer)`` is the first of ``requests``.
    """
    sessions = [request.session for request in (*requests, model) if request.session]
    given = [r for r in (*requests, model) if r.session and r.session.config_given]
    if given and given[0].is_callback:
        given = [request for request in reversed(given) if request.is_callback]
    ranked = (*(request.session for request in given), model.session, *sessions)
    chosen = next(filter(None, ranked), None) or Session()
    for session in sessions:
        if chosen.tokenizer is None:
            chosen.tokenizer = session.tokenizer
        for name, plugin in session.plugins.list_name_plugin():
            is_installed = name != session.plugins.get_canonical_name(plugin)
            if not (is_installed or chosen.plugins.is_registered(plugin)):
                chosen.plugins.register(plugin)
    if model.session and is_among(model, requests):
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
