"""Checks what a step of the user's passes to a transformers model, and explains its errors.

Such a step may change a batch, or compute a loss of its own. So the checks read the arguments of
the model's first calls, and labels count only if the loss that it made of them is backpropagated.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fixkit.common.hooks import TransientHook
from fixkit.common.host_sync import is_capturing, to_host
from fixkit.common.modules import is_peft_model
from fixkit.common.tracebacks import frames_of
from fixkit.faults import safety_net
from fixkit.fixes.collate.fields import IDS, LABELS, MASK, POSITIONS
from fixkit.fixes.collate.labels import no_eos, problems
from fixkit.fixes.collate.labels.expected import Expected, read_expected
from fixkit.fixes.collate.labels.first_batches import BATCHES, CHECKS
from fixkit.fixes.collate.model_info import inner_model, innermost, read_model_info
from fixkit.fixes.collate.own_loss import read_own_loss
from fixkit.report.finding import Finding
from fixkit.steps import Microbatch, StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

_FIELDS = (IDS, LABELS, MASK, POSITIONS, problems.SHIFT_LABELS)
_MOST_CALLS = 8
_USE_OF_NONE = re.compile(r"NoneType.*'(backward|item|detach)'|unsupported operand.*NoneType")


def watch_model_calls(run: Run) -> StepWatcher | None:
    """Hook the transformers model in ``run.model``, if it has one with an unchanged ``forward``."""
    with safety_net(run.report.add, "collate", CHECKS):
        model = inner_model(innermost(run.model)) or innermost(run.model)
        expected = read_expected(model, run.tokenizer)
        if expected is not None and read_own_loss(model, read_model_info(None, model)) is not None:
            return _ModelCalls(run, model, expected)
    return None


class _Hook(TransientHook):
    def __init__(self, look: Any, run: Run) -> None:
        self._look, self._notify = look, run.report.add

    def __call__(self, module: nn.Module, *call: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or is_capturing():
            return
        with safety_net(self._notify, "collate", CHECKS):
            self._look(*call)


class _ModelCalls(StepWatcher):
    fix = "collate"
    checks = CHECKS

    def __init__(self, run: Run, model: nn.Module, expected: Expected) -> None:
        self._report, self._expected = run.report, expected
        self._info = read_model_info(run.tokenizer, model)
        settings, self._eos = run.config.collate, None
        if settings.expect_eos and settings.restore_eos:
            datasets = [getattr(data, "dataset", data) for data in run.datasets]
            self._eos = no_eos.EosCheck(self._info, run.tokenizer, datasets)
        self._calls = self._microbatches = 0
        self._has_loss = False
        self._inputs: dict[str, Any] | None = None
        self._unlabelled: list[str] = []
        self._trained: list[dict[str, Any]] = []
        self._topics: set[str] = set()
        # PEFT calls the model's forward directly, which runs no hooks.
        wrappers = (m for m in run.model.modules() if is_peft_model(m))
        hooked = next((m for m in wrappers if innermost(m) is model), model)
        self._handles = [
            hooked.register_forward_pre_hook(_Hook(self._before, run), with_kwargs=True),
            hooked.register_forward_hook(_Hook(self._after, run)),
        ]

    def _before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls, self._inputs = self._calls + 1, None
        if self._calls > _MOST_CALLS:
            return
        given = {**dict(zip([IDS] if self._info.causal else [], args, strict=False)), **kwargs}
        if not self._has_loss:
            self._unlabelled = list(given) if given.get(LABELS) is None else []
        self._inputs = _on_host(given)
        self._send(*problems.fatal_problems(self._inputs, self._expected))

    def _after(self, args: tuple[Any, ...], output: Any) -> None:
        inputs, self._inputs = self._inputs, None
        if inputs is None or LABELS not in inputs or not isinstance(output, Mapping | tuple):
            return
        loss = output.get("loss") if isinstance(output, Mapping) else output[0]
        if isinstance(loss, Tensor) and loss.grad_fn is not None:
            trained = self._trained
            loss.register_hook(lambda _: trained.append(inputs))

    def before_backward(self, microbatch: Microbatch) -> None:
        self._microbatches += 1
        if microbatch.loss is not None:
            self._unlabelled, self._has_loss = [], True
        elif self._microbatches == 2:  # Lightning skips a step that returns None.
            self._report_missing_labels()

    def after_backward(self, microbatch: Microbatch) -> None:
        if not self._handles:
            return
        for inputs in self._trained:
            self._send(*problems.silent_problems(inputs, self._expected, self._info.pad_id))
            if self._eos is not None and (finding := self._eos(inputs)) is not None:
                settings = {found.setting for found in self._report.findings}
                self._send(*[] if "collate.restore_eos" in settings else [finding])
        waits = self._trained and self._eos is not None and not self._eos.done
        self._trained.clear()
        # In a compiled model the hooks do not run, and removing them would compile it again.
        if self._calls and self._microbatches >= (_MOST_CALLS if waits else BATCHES):
            self.close()

    def on_error(self, error: BaseException) -> None:
        if _USE_OF_NONE.search(str(error)):
            self._report_missing_labels()

    def close(self) -> None:
        self._calls = _MOST_CALLS  # A copy of the model keeps the hooks.
        while self._handles:
            self._handles.pop().remove()

    def _report_missing_labels(self) -> None:
        if self._unlabelled and self._expected.task:
            self._send(problems.missing_labels(self._unlabelled, self._expected))

    def _send(self, *findings: Finding) -> None:
        for finding in findings:
            if finding.topic not in self._topics:
                self._topics.add(finding.topic)
                self._report.add(finding)


def explain(error: BaseException) -> Finding | None:
    """Return what was wrong with the ids or labels of the model call that raised ``error``."""
    if not isinstance(error, IndexError | RuntimeError | ValueError) or "memory" in str(error):
        return None
    for frame in reversed(frames_of(error)):
        is_theirs = str(frame.f_globals.get("__name__")).startswith("transformers.models.")
        given = frame.f_locals if is_theirs and frame.f_code.co_name == "forward" else {}
        if {IDS, "self"} <= given.keys() and (expected := read_expected(given["self"])) is not None:
            shifted = given.get("kwargs", {}).get(problems.SHIFT_LABELS)
            return _cause({**given, problems.SHIFT_LABELS: shifted}, expected)
    return None


def _cause(given: dict[str, Any], expected: Expected) -> Finding | None:
    embedded = given.get("inputs_embeds") if given.get(POSITIONS) is None else None
    length = embedded.shape[-2] if isinstance(embedded, Tensor) else 0
    if expected.positions is not None and length > expected.positions:
        found = problems.too_long("A row of 'inputs_embeds'", length, expected)
        return replace(found, done="Shorten the text, and leave room for any virtual tokens.")
    try:
        inputs = _on_host(given)
    except RuntimeError:  # After a device-side assert, only the shapes can be read.
        tensors = {key: value for key in _FIELDS if isinstance(value := given.get(key), Tensor)}
        inputs = {key: torch.zeros(value.shape, dtype=torch.long) for key, value in tensors.items()}
    # Most models give positions to the padding too.
    unmasked = {key: value for key, value in inputs.items() if key != MASK}
    return next(problems.fatal_problems(unmasked, expected), None)


def _on_host(given: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {key: value for key in _FIELDS if type(value := given.get(key)) is Tensor}
    if (mask := tensors.get(MASK)) is not None and mask.ndim != 2:
        del tensors[MASK]
    return dict(zip(tensors, to_host(*tensors.values()), strict=True))
