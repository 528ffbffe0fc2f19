"""What the processes of a run leave in its scratch folder, for ``fixkit compare`` to read."""

from __future__ import annotations

import json
import os
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from numpy.typing import NDArray

FOLDER_VARIABLE = "FIXKIT_COMPARE_FOLDER"

Ending = Literal["steps", "skipped", "no optimizer", "fault"]


@dataclass
class TensorStep:
    """One rank's part of a parameter in one optimizer step.

    Attributes:
        shape: Of that part.
        replicas: How many ranks hold the same part.
        grad_norm: Before clipping.
        change_norm: Of the step's change of the weights.
        is_exact: Whether ``change_norm`` was computed, and not estimated from the projection.
        grad_projection: A seeded random projection of the gradient that the optimizer got.
        change_projection: The same of the change.
        grad_sample: Elements of the gradient, at seeded positions.
        change_sample: The change at those positions.
    """

    shape: tuple[int, ...]
    replicas: float
    grad_norm: float
    change_norm: float
    is_exact: bool
    grad_projection: NDArray[Any]
    change_projection: NDArray[Any]
    grad_sample: NDArray[Any]
    change_sample: NDArray[Any]


@dataclass
class Step:
    """One step of every optimizer, on one rank.

    Attributes:
        loss: The sum of what was backpropagated, without a gradient scaler's factor.
        seconds: Since the step before. None for the first.
        precision: The coarsest in use so far: fp32, tf32, fp16 or bf16.
        skipped: How many steps a gradient scaler skipped before this one.
    """

    tensors: list[TensorStep] = field(default_factory=list)
    loss: float | None = None
    seconds: float | None = None
    peak_bytes: int = 0
    device: str = "cpu"
    precision: str = "fp32"
    skipped: int = 0


@dataclass
class Progress:
    """How far a process that trains has come. ``ending`` says why it is waiting to be ended."""

    rank: int
    world_size: int
    started: float
    ending: Ending | None = None


@dataclass(frozen=True)
class Plan:
    """What the processes of a run are to do."""

    steps: int
    is_baseline: bool


class Scratch:
    """The scratch folder of one run. Only its owner can write to it.

    Attributes:
        output: The command's standard output and error.
        lock: ``fixkit compare`` holds a lock on it for as long as it lives.
        files: The folder of the ``FileGuard``.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.output = self.folder / "output.log"
        self.lock = self.folder / "lock"
        self.files = self.folder / "files"

    def write_plan(self, plan: Plan) -> None:
        """Set up the folder, before the run."""
        self.files.mkdir(parents=True)
        self._write("plan.json", json.dumps(asdict(plan)).encode())

    def plan(self) -> Plan:
        """Return what ``write_plan`` was given."""
        return Plan(**json.loads((self.folder / "plan.json").read_bytes()))

    def check_in(self) -> None:
        """Record that this process is guarded and measured."""
        (self.folder / f"{os.getpid()}.process").touch()

    def has_checked_in(self, pid: int) -> bool:
        """Whether that process has called ``check_in``."""
        return (self.folder / f"{pid}.process").exists()

    def write_progress(self, progress: Progress) -> None:
        """Replace this process's progress."""
        self._write(f"{os.getpid()}.progress", json.dumps(asdict(progress)).encode())

    def progress(self) -> dict[str, Progress]:
        """Return the progress of each process that trains, by its id, in the order of starting."""
        files = self.folder.glob("*.progress")
        found = {file.stem: Progress(**json.loads(file.read_bytes())) for file in files}
        return dict(sorted(found.items(), key=lambda item: item[1].started))

    def append_step(self, number: int, step: Step) -> None:
        """Add one optimizer's part of this process's step ``number``."""
        count = len(list(self.folder.glob(f"{os.getpid()}-*.step")))
        self._write(f"{os.getpid()}-{count:06}.step", pickle.dumps((number, step)))

    def steps(self) -> dict[int, list[Step]]:
        """Return the steps of each rank."""
        ranks: dict[int, list[Step]] = {}
        for pid, progress in self.progress().items():
            steps: dict[int, Step] = {}
            for file in sorted(self.folder.glob(f"{pid}-*.step")):
                number, part = pickle.loads(file.read_bytes())
                steps[number] = _joined(steps[number], part) if number in steps else part
            ranks.setdefault(progress.rank, []).extend(steps.values())
        return dict(sorted(ranks.items()))

    def write_findings(self, findings: list[Finding]) -> None:
        """Replace this process's findings."""
        self._write(f"{os.getpid()}.findings", pickle.dumps(findings))

    def findings(self) -> list[Finding]:
        """Return the findings of all processes. Of those on one topic, the lowest rank's."""
        ranks = {pid: progress.rank for pid, progress in self.progress().items()}
        files = sorted(self.folder.glob("*.findings"), key=lambda f: ranks.get(f.stem, len(ranks)))
        found: list[Finding] = []
        for file in files:
            known = set(map(_subject, found))
            found += [one for one in pickle.loads(file.read_bytes()) if _subject(one) not in known]
        return list(dict.fromkeys(found))

    def _write(self, name: str, data: bytes) -> None:
        partial = self.folder / f"{name}.partial"
        partial.write_bytes(data)
        partial.replace(self.folder / name)


def _joined(first: Step, second: Step) -> Step:
    """Return the step of two optimizers, the second of which stepped later."""
    second.tensors = first.tensors + second.tensors
    second.skipped += first.skipped
    if first.loss is not None:
        second.loss = first.loss + (second.loss or 0.0)
    second.seconds = None if first.seconds is None else first.seconds + (second.seconds or 0.0)
    return second


def _subject(finding: Finding) -> tuple[str, ...]:
    return finding.fix, finding.status, finding.effect, finding.setting, finding.topic
