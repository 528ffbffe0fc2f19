"""The report of a run: its findings, on the terminal and as JSON."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fixkit.common.text import printable
from fixkit.errors import FixkitError
from fixkit.report.config import ReportConfig
from fixkit.report.finding import OTHER_SAMPLE_TOPIC, SAMPLE_TOPIC, Finding, Notify
from fixkit.report.notebook import to_html
from fixkit.report.policy import Policy
from fixkit.report.summary import summarize
from fixkit.report.terminal import print_findings, print_paragraph
from fixkit.report.workers import Relay
from fixkit.stages import COLLATE, stage_index

FORMAT_VERSION = 1


class Report:
    """What each fix saw and did. It stays live: findings arrive for as long as the run goes on.

    Attributes:
        policy: That of the run's config.
        sample: A decoded training sample with its trained tokens marked, once there is one.
        has_steps: Whether an adapter reports the steps, between which ``strict`` is enforced.
    """

    # Defaults of the class, since pickles of format 1 lack these.
    policy = Policy()
    sample = ""
    _sample_is_trained = False
    has_steps = False
    _summary_shown = ""
    _causes: frozenset[Finding] = frozenset()

    def __init__(self, settings: ReportConfig | None = None) -> None:
        self.settings = settings or ReportConfig()
        self._findings: list[Finding] = []
        self._relay: Relay | None = None
        self._shown: set[tuple[str, str, str]] | None = None

    @property
    def findings(self) -> list[Finding]:
        """Every finding so far, in the order in which the fixes run."""
        self.collect()
        return self._sorted()

    @property
    def summary(self) -> dict[str, Any]:
        """What changed a result, what was rescued, the memory saved, and what needs attention."""
        return summarize(self.findings, self.policy.mode)

    def add(self, *findings: Finding) -> None:
        """Record findings. A repeat is dropped, and ``not_needed`` yields to another outcome."""
        self._record(findings)
        is_live = self._shown is not None and not self.has_steps
        if is_live and any(finding.status == "warning" for finding in findings):
            self._enforce_unless_failing()

    def add_causes(self, *findings: Finding) -> None:
        """Record and publish why the run is failing. ``strict`` does not stop it for them."""
        self._causes |= set(findings) - set(self._findings)
        self._record(findings)
        if self._shown is None:
            self.collect()
            self._emit()

    def relay(self) -> Notify:
        """Return a picklable ``add`` that also works in data-loader workers."""
        if self._relay is None:
            self._relay = Relay(self.add)
        return self._relay

    def collect(self) -> None:
        """Take in what data-loader workers have found."""
        if self._relay is not None:
            self._record(self._relay.collect())

    def enforce(self) -> None:
        """Under ``strict``, stop the run if there is a warning."""
        if not self.policy.strict:
            return
        if warnings := [
            f for f in self.findings if f.status == "warning" and f not in self._causes
        ]:
            found = " ".join(f"{f.message} [{f.setting or f.fix}]" for f in warnings)
            seen, done = "`strict` is on, and there is a warning.", "Resolve it, or turn that off."
            self._record([Finding(warnings[0].fix, "stopped", seen, done, "strict", "strict")])
            if self._shown is None:
                self._emit()
            raise FixkitError(f"`strict` stops the run on a warning: {found}")

    def publish(self) -> None:
        """On rank 0, print the report and write its JSON file, as the config asks.

        The report prints once. A finding that arrives later prints on its own and updates the file.
        """
        self.collect()
        if self._shown is None:
            self._emit()
            self._enforce_unless_failing()

    def close(self) -> None:
        """Publish the report, and print the summary unless that has been printed as it stands."""
        self.collect()
        if self._shown is None:
            self._emit()
        summary = self.summary
        if summary["text"] != self._summary_shown and self.settings.enabled and _rank() == 0:
            self._summary_shown = summary["text"]
            print_paragraph(summary["text"], title=f"fixkit summary (mode: {summary['mode']})")

    def to_dict(self) -> dict[str, Any]:
        """Return the report in its JSON format."""
        rows = [{**dataclasses.asdict(found), "message": found.message} for found in self.findings]
        added = {"summary": self.summary, "sample": self.sample}
        return {"format_version": FORMAT_VERSION, "findings": rows, **added}

    def to_json(self) -> str:
        """Return the report as JSON text."""
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Write the report to ``path``, making its folder if need be."""
        file = Path(path)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.to_json(), encoding="utf-8")
        except OSError as error:
            raise FixkitError(
                f"Cannot write the report to {file}: {error.strerror}. Choose another report.path."
            ) from error

    def __str__(self) -> str:
        return "\n".join(f"{f.fix}: {f.status}: {f.message}" for f in self.findings)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(printable(str(self)))

    def _repr_html_(self) -> str:
        return to_html(self.findings, filter(None, [self.sample, self.summary["text"]]))

    def _record(self, findings: Iterable[Finding]) -> None:
        before = self._findings
        for finding in findings:
            if (finding.fix, finding.topic) == (COLLATE, SAMPLE_TOPIC):
                self.sample = self.sample if self._sample_is_trained else finding.seen
                self._sample_is_trained = True
            elif (finding.fix, finding.topic) == (COLLATE, OTHER_SAMPLE_TOPIC):
                self.sample = self.sample or finding.seen
            else:
                self._findings = _merged(self._findings, finding)
        if self._shown is not None and self._findings != before:
            self._emit()

    def _enforce_unless_failing(self) -> None:
        if sys.exc_info()[1] is None:  # The error that is on its way out says more.
            self.enforce()

    def _sorted(self) -> list[Finding]:
        return sorted(self._findings, key=lambda finding: stage_index(finding.fix))

    def _emit(self) -> None:
        first = self._shown is None
        shown = self._shown or set()
        news = [
            finding
            for finding in self._sorted()
            if _identity(finding) not in shown and (first or finding.status != "not_needed")
        ]
        self._shown = shown | {_identity(finding) for finding in news}
        if _rank() != 0:
            return
        if self.settings.enabled and news:
            print_findings(news, title="fixkit report" if first else "fixkit update")
        if self.settings.enabled and first and self.sample:
            print_paragraph(self.sample, title="A sample, with its trained tokens in « »")
        if self.settings.path is not None:
            try:
                self.write_json(self.settings.path)
            except FixkitError as error:  # A full disk under the report must not end the training.
                print(f"fixkit: {error}", file=sys.stderr)


def _identity(finding: Finding) -> tuple[str, str, str]:
    return finding.fix, finding.status, finding.topic or finding.message


def _merged(findings: Iterable[Finding], new: Finding) -> list[Finding]:
    findings = list(findings)
    if new in findings:
        return findings
    kept = [f for f in findings if not (new.topic and (f.fix, f.topic) == (new.fix, new.topic))]
    if any(_yields(new, other) for other in kept if other.status != "not_needed"):
        return kept
    return [f for f in kept if not _yields(f, new)] + [new]


def _yields(finding: Finding, other: Finding) -> bool:
    """Whether ``other`` makes a ``not_needed`` idle. One about a key yields only on that key."""
    if finding.status != "not_needed" or finding.fix != other.fix:
        return False
    if "." in finding.setting and other.status == "not_needed" and finding.topic and other.topic:
        return False  # Each says why its own subject, such as one of two heads, was left alone.
    return "." not in finding.setting or finding.setting == other.setting


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "0")  # Lightning sets no RANK.
    return int(rank) if rank.isdigit() else 0
