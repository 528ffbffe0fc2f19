"""Settles which config counts when fixkit was turned on in several ways at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fixkit import ConfigError, Session, load_config


@dataclass
class Request:
    """One way in which fixkit was turned on.

    Attributes:
        session: None for an entry point, which has no config or report of its own.
        explicit: Whether it is known that the user gave the config.
    """

    session: Session | None
    explicit: bool = False

    def __post_init__(self) -> None:
        if self.session is not None:
            self.session.report.relay()  # Workers can reach only one that was made before them.


def choose(requests: Sequence[Request], earlier: Session | None) -> Session:
    """Return the first session whose config was given, or else one with the config in force.

    ``earlier`` is the session that the model already has.
    """
    candidates = [request for request in (*requests, Request(earlier)) if request.session]
    sessions = [request.session for request in candidates if request.session]
    given = (r.session for r in candidates if r.explicit or _has_own_config(r.session))
    chosen = next(given, None) or earlier or (sessions[0] if sessions else Session())
    for session in sessions:
        if chosen.tokenizer is None:
            chosen.tokenizer = session.tokenizer
    if earlier is not None and any(request.session is earlier for request in requests):
        chosen.report.add(*(found for found in earlier.report.findings if found.status == "fixed"))
    return chosen


def deliver(session: Session, requests: Sequence[Request]) -> None:
    """Copy the findings into every report that the user may hold, in the parent process too."""
    findings = session.report.findings
    for other in {session, *(request.session for request in requests if request.session)}:
        send = other.report.relay()
        for finding in findings:
            send(finding)
    session.report.collect()  # A worker reads back what it sent: now, before any of it is outdated.


def _has_own_config(session: Session | None) -> bool:
    try:
        return session is not None and session.config != load_config()
    except ConfigError:  # Then the session's cannot have come from that file.
        return True
