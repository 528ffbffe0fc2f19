"""What an adapter calls with a ``SplitBatch``.

The step runs on each part, but no backward pass does until the last part, whose loss is replaced
by that of the whole batch. So the trainer, the other fixes and the other ranks see one microbatch,
and it takes the memory of one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor, nn

from fixkit.adapting.apart.metrics import TokenCounter
from fixkit.adapting.apart.probe import Probe, Step
from fixkit.adapting.apart.ranks import delayed_reduction, without_collectives
from fixkit.adapting.apart.refusal import CannotRunApart, GradientWatch, refusing_batch_norm
from fixkit.adapting.apart.terms import outline
from fixkit.adapting.apart.weights import PartLoss, Reduction, combine, weigh
from fixkit.common.collators import SplitBatch, without_guard
from fixkit.common.modules import has_shards
from fixkit.errors import FixkitError
from fixkit.report.finding import Finding
from fixkit.report.report import Report
from fixkit.run import Run
from fixkit.steps import stopping

_SETTING = "collate.pad_ragged"
_TO_PAD = "pad in the collator, or give each field's padding value in `collate.fill`"


def can_run_apart(run: Run) -> bool:
    """False for a sharded model: each of its forward passes needs every rank."""
    return run.sharding in ("none", "ddp") and not has_shards(run.model)


@dataclass
class Outcome:
    """What running a batch's parts gave.

    Attributes:
        outputs: What the step returned for each part.
        weights: Each part's weight in the loss of the first backward pass.
        losses: The value of the batch's loss in each backward pass.
    """

    outputs: list[Any] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)

    def weighted(self, values: Sequence[Any]) -> Any:
        """Combine one value of each part as their losses were. A None counts as 0."""
        pairs = zip(values, self.weights, strict=True)
        return sum(value * weight for value, weight in pairs if weight and value is not None)


class Apart:
    """Runs the split batches of one loader.

    Args:
        report: Gets the findings.
        loader: Its collator makes the batches on which the step is tested.

    Attributes:
        retain_graph: Whether the backward pass that is being submitted keeps its graph.
        is_testing: Whether the step is being tested, so that only its losses' ratios count.
    """

    def __init__(self, report: Report, loader: Any) -> None:
        self.retain_graph = self.is_testing = False
        self._report = report
        self._collate_fn = without_guard(loader.collate_fn)
        self._reductions: list[Reduction] | None = None
        self._tested: set[object] = set()
        self._token_means: set[str] | None = None
        self._reported: set[str] = set()

    def train(
        self,
        batch: SplitBatch,
        step: Step,
        model: nn.Module,
        *,
        prepare: Callable[[Any], Any],
        owners: Sequence[object] = (),
        passes: int | None = None,
    ) -> Outcome:
        """Run a training step on the parts. Test that this is right, again if its loss changes.

        Args:
            batch: Its parts are ready for the step.
            step: Called as ``step(part, submit)``. In place of each backward pass it calls
                ``submit(loss)``, and backpropagates the result unless that is None.
            model: The model, in its DDP wrapper if it has one.
            prepare: Makes a collated batch ready for the step, as the trainer would.
            owners: Other objects whose attributes the step may change. The test restores them.
            passes: How often the step submits a loss, if the trainer runs the backward pass. None
                if the user's code does, and may go on to use the gradients.
        """
        outcome = Outcome()
        earlier: list[list[PartLoss]] = []
        watches = passes is None

        def test(count: int, outlines: object = None) -> None:
            if outlines not in self._tested or len(self._reductions or ()) != count:
                size = max(2, sum(batch.sizes))
                with self._testing(model, prepare, owners) as probe:
                    found = probe.reductions(step, batch.samples, count, size)
                if found is not None or len(self._reductions or ()) != count:
                    self._reductions = found
                if found is not None:
                    self._tested |= {outlines, None}

        with self._stopping(batch):
            with without_collectives(model), refusing_batch_norm(model):
                for part in batch.parts[:-1]:
                    output, losses = _without_backward(step, part, watches)
                    outcome.outputs.append(output)
                    earlier.append(losses)
                    _require_passes(len(losses), passes := passes or len(losses))
                    if len(earlier) == 1:  # Lazy layers now exist, and the loss shows its terms.
                        test(passes, tuple(outline(loss.tensor) for loss in losses))
                if not earlier:
                    test(passes or 1)
            reductions = self._run_last(batch, step, model, earlier, passes or 1, outcome)
        if self._reductions is not None:
            how = "; then ".join(dict.fromkeys(reduction.value for reduction in reductions))
            self._report_once(batch, f"The step runs on them apart, and the losses are {how}.")
        return outcome

    def evaluate(
        self,
        batch: SplitBatch,
        step: Callable[[Any], tuple[Any, Mapping[str, Any]]],
        model: nn.Module,
        *,
        prepare: Callable[[Any], Any],
        owners: Sequence[object] = (),
    ) -> tuple[list[Any], dict[str, Tensor]]:
        """Run an evaluation step on the parts. The first time, test that this is right.

        ``step(part)`` returns its output, and its scalar metrics by name. The other arguments are
        as in ``train``.

        Returns:
            Each part's output, and the batch's value of each metric that is a mean over tokens.
        """

        def measure(part: Any) -> dict[str, float]:
            return {name: float(value) for name, value in step(part)[1].items()}

        def run(part: Any) -> tuple[Any, Mapping[str, Any], TokenCounter]:
            counter = TokenCounter()
            with counter if self._token_means else contextlib.nullcontext():
                return *step(part), counter

        with self._stopping(batch):
            with without_collectives(model), refusing_batch_norm(model):
                if self._token_means is None:
                    with self._testing(model, prepare, owners) as probe:
                        self._token_means = probe.test_metrics(measure, batch.samples)
                results = [run(part) for part in batch.parts[:-1]]
            results.append(run(batch.parts[-1]))
        means: dict[str, Any] = {}
        for name in self._token_means or ():
            pairs = [(m[name], counter.tokens(m[name])) for _, m, counter in results if name in m]
            if all(count is not None for _, count in pairs) and any(count for _, count in pairs):
                total = sum(value * count for value, count in pairs if count)
                means[name] = total / sum(count or 0 for _, count in pairs)
        return [output for output, _, _ in results], means

    def report_evaluation(self, batch: SplitBatch) -> None:
        """Report that a batch was evaluated in parts."""
        self._report_once(batch, "They are evaluated apart, and their metrics are combined.")

    def refuse(self, batch: SplitBatch, reason: str) -> NoReturn:
        """Stop the run. ``reason`` says, in whole sentences, why these cannot be run apart."""
        error = FixkitError(
            f"{_seen(batch)} Running them apart would not give the batch's result. {reason} To "
            f"train on this batch, {_TO_PAD}."
        )
        with stopping(self._report, "collate"):
            raise error
        raise error

    def _run_last(
        self,
        batch: SplitBatch,
        step: Step,
        model: nn.Module,
        earlier: list[list[PartLoss]],
        passes: int,
        outcome: Outcome,
    ) -> list[Reduction]:
        used: list[Reduction] = []

        def submit(loss: Tensor | None) -> Tensor | None:
            if (index := len(used)) == passes:
                _require_passes(index + 1, passes)
            losses = [*(each.pop(0) for each in earlier), PartLoss.of(loss)]
            known = self._reductions[index] if self._reductions else Reduction.TOKENS
            reduction, weights = weigh(losses, batch.sizes, known)
            used.append(reduction)
            outcome.weights = outcome.weights or weights
            total = combine(
                losses, weights, reduction, before_last=reduce, retain_graph=self.retain_graph
            )
            if total is not None:
                outcome.losses.append(total.detach().clone())
            return total

        with delayed_reduction(model) as reduce:
            outcome.outputs.append(step(batch.parts[-1], submit))
        _require_passes(len(used), passes)
        return used

    @contextlib.contextmanager
    def _testing(
        self, model: nn.Module, prepare: Callable[[Any], Any], owners: Sequence[object]
    ) -> Iterator[Probe]:
        collate = self._collate_fn
        self.is_testing = True
        try:
            yield Probe(lambda samples: prepare(collate(samples)), model, [*owners, collate])
        finally:
            self.is_testing = False

    @contextlib.contextmanager
    def _stopping(self, batch: SplitBatch) -> Iterator[None]:
        try:
            yield
        except CannotRunApart as reason:
            self.refuse(batch, str(reason))
        except FixkitError:
            raise
        except Exception as error:  # Bad data, as at batch size 1, or a step that needs pairs.
            seen = f"{_seen(batch)} Run apart, they raised {type(error).__name__}."
            done = f"If the data is right and the step needs whole batches, {_TO_PAD}."
            self._report.add(
                Finding("collate", "warning", seen, done, "collate.fill", "apart error")
            )
            raise

    def _report_once(self, batch: SplitBatch, done: str) -> None:
        if done not in self._reported:
            self._reported.add(done)
            advice = f"{done} That is slower. To avoid it, {_TO_PAD}."
            self._report.add(
                Finding("collate", "fixed", _seen(batch), advice, _SETTING, done, "rescued")
            )


def _without_backward(step: Step, part: Any, watches: bool) -> tuple[Any, list[PartLoss]]:
    losses: list[PartLoss] = []
    with contextlib.ExitStack() as stack:

        def submit(loss: Tensor | None) -> None:
            losses.append(PartLoss.of(loss))
            if watches and len(losses) == 1:  # From here on it would find gradients missing.
                stack.enter_context(GradientWatch())

        return step(part, submit), losses


def _require_passes(passes: int, expected: int) -> None:
    if not passes:
        raise CannotRunApart("The step does not run its backward pass through the trainer.")
    if passes != expected:
        raise CannotRunApart("The step runs more backward passes for some samples than for others.")


def _seen(batch: SplitBatch) -> str:
    cause = " ".join(batch.cause.split())[:200].rstrip(".")
    return f"The samples of a batch will not stack ({cause}), and padding could change the result."
