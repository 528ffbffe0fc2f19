"""Times the loss and measures its peak memory, beside plain torch and the installed peers."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fixkit.commands.selftest import devices
from fixkit.commands.selftest.heads import (
    LOSS_SCALE,
    Inputs,
    Shape,
    error_limits,
    largest_shape,
    matmul_seconds,
)
from fixkit.commands.selftest.loss_checks import cross_entropy, loss_of_each_sample
from fixkit.commands.selftest.results import (
    Tensors,
    describe_error,
    judge,
    relative_errors,
    why_not_fixed,
)
from fixkit.errors import is_out_of_memory

PLAIN, FIXKIT = "plain torch", "fixkit"

_TOKENS = 8192
_ROUNDS, _SECONDS = (2, 10), 6.0
_REFERENCE_BLOCKS = 16

FusedLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes hidden states ``[N, H]``, a weight ``[V, H]`` and labels ``[N]``."""


@dataclass(frozen=True)
class Case:
    """A column of the table. In each, the loss is the mean over all tokens."""

    name: str
    short: bool = False
    by_sample: bool = False


CASES = (Case("Wide"), Case("Short", short=True), Case("Four losses", by_sample=True))


@dataclass
class Cell:
    """What one implementation did in one case.

    Attributes:
        problem: Shown in place of the figures, if there are none.
        seconds: Its best time, forward and backward.
        matmul_seconds: The best time of the bare matmuls, in the same rounds.
        peak: Bytes above the inputs and the gradients.
        errors: Of the loss and each gradient, against fp32.
        failed: Whether this shows a fault in fixkit.
    """

    problem: str = ""
    note: str = ""
    seconds: float = math.inf
    matmul_seconds: float = math.inf
    peak: int | None = None
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    triton: bool = False
    failed: bool = False


def _liger(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    module = importlib.import_module("liger_kernel.transformers")
    loss: Tensor = module.LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels)
    return loss


def _cut_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    module = importlib.import_module("cut_cross_entropy")
    loss: Tensor = module.linear_cross_entropy(hidden, weight, labels)
    return loss


PEERS: dict[str, tuple[str, FusedLoss]] = {
    "Liger": ("liger_kernel", _liger),
    "CCE": ("cut_cross_entropy", _cut_cross_entropy),
}


def shape_of_timing(device: torch.device, dtype: torch.dtype) -> Shape:
    """Return the size of the case Wide. Plain torch may not fit in it."""
    return largest_shape(
        _TOKENS,
        device,
        least_divisor=4 if device.type == "cpu" else 1,
        most_seconds={dtype: 2.0, torch.float32: 6.0},
        # The weight and its gradient, again in fp32 for the reference, and the bare logits.
        bytes_needed=lambda shape: shape.vocabulary * (16 * shape.hidden + 4 * shape.tokens),
    )


def time_losses(
    device: torch.device, dtype: torch.dtype, shape: Shape
) -> Iterator[tuple[str, list[Cell]]]:
    """Yield each implementation's name and its cells.

    The peers come last, one by one: after a bad kernel, nothing runs on that GPU in this process.
    """
    peers = [name for name, (package, _) in PEERS.items() if importlib.util.find_spec(package)]
    for names in [[PLAIN, FIXKIT], *([peer] for peer in peers)]:
        columns = []
        for case in CASES:
            try:
                devices.release_memory(device)
                columns.append(_measure(names, case, device, dtype, shape))
            except Exception as error:
                columns.append({name: _cell_of(error, name) for name in names})
        for name in names:
            yield name, [column[name] for column in columns]


def _measure(
    names: Sequence[str], case: Case, device: torch.device, dtype: torch.dtype, shape: Shape
) -> dict[str, Cell]:
    """Check each implementation and take its peak. Then time them in turns."""
    torch.manual_seed(0)
    tokens = shape.tokens // 4 if case.short else shape.tokens
    x = Inputs.random(dataclasses.replace(shape, tokens=tokens), device, dtype)
    deferred, report = x.with_fixkit()
    steps = {
        name: functools.partial(_step, name, case, deferred if name == FIXKIT else x)
        for name in names
    }
    expected, cells = _reference(x), {}
    for name, step in steps.items():
        try:
            cells[name] = _first_steps(step, x, expected)
        except Exception as error:
            cells[name] = _cell_of(error, name)
        x.take_gradients()
        devices.release_memory(device)
    limits = error_limits(expected, cells[PLAIN].errors if PLAIN in cells else {}, dtype)
    del expected
    _time_in_turns(steps, cells, x)

    if (ours := cells.get(FIXKIT)) and ours.errors:
        result = judge(ours.errors, limits)
        ours.failed |= result.failed
        ours.note = result.note or ours.note or why_not_fixed(report, "loss")
    elif ours and not cells[PLAIN].problem:  # It ran out of memory where plain torch did not.
        ours.failed = True
    return cells


def _step(name: str, case: Case, x: Inputs) -> Tensors:
    if name not in PEERS:
        loss = (loss_of_each_sample if case.by_sample else cross_entropy)(x)
    elif case.by_sample:
        samples = zip(x.hidden, x.labels, strict=True)
        losses = [PEERS[name][1](hidden, x.head.weight, labels) for hidden, labels in samples]
        loss = torch.stack(losses).mean()
    else:
        loss = PEERS[name][1](x.hidden.flatten(0, 1), x.head.weight, x.labels.flatten())
    # Only fp16 is trained with a scaler, and a factor costs some implementations a pass.
    torch.autograd.backward(loss * LOSS_SCALE if x.hidden.dtype == torch.float16 else loss)
    return {"loss": loss.detach(), **x.take_gradients()}


def _reference(x: Inputs) -> Tensors:
    """Return the loss and gradients in fp32, by blocks of tokens: it fits where torch does not."""
    scale = LOSS_SCALE if x.hidden.dtype == torch.float16 else 1.0
    x = x.in_fp32()
    total, count = x.hidden.new_zeros(()), x.labels.numel()
    for block in torch.arange(count).to(total.device).chunk(_REFERENCE_BLOCKS):
        logits = x.head(x.hidden.flatten(0, 1)[block])
        loss = F.cross_entropy(logits, x.labels.flatten()[block], reduction="sum") / count
        torch.autograd.backward(loss * scale)
        total += loss.detach()
    return {"loss": total, **x.take_gradients()}


def _first_steps(step: Callable[[], Tensors], x: Inputs, expected: Tensors) -> Cell:
    step()  # Imports and compiles.
    results: list[Tensors] = []
    with devices.triton_launches() as launches:
        peak = devices.peak_bytes(lambda: results.append(step()), x.hidden.device)
    if peak is not None:
        peak = max(0, peak - x.hidden.nbytes - x.head.weight.nbytes)
    return Cell(peak=peak, errors=relative_errors(results[0], expected), triton=bool(launches))


def _time_in_turns(
    steps: Mapping[str, Callable[[], Tensors]], cells: dict[str, Cell], x: Inputs
) -> None:
    """Keep the best of several rounds. A single timing can be off by a fifth."""
    start, (least, most) = time.perf_counter(), _ROUNDS
    for done in range(most):
        running = {name: cell for name, cell in cells.items() if not cell.problem}
        if not running or (done >= least and time.perf_counter() - start > _SECONDS):
            return
        bare = matmul_seconds(x)
        for name, cell in running.items():
            try:
                cell.seconds = min(cell.seconds, devices.seconds(steps[name], x.hidden.device))
                cell.matmul_seconds = min(cell.matmul_seconds, bare)
            except Exception as error:
                cells[name] = dataclasses.replace(_cell_of(error, name), errors=cell.errors)
                x.take_gradients()


def _cell_of(error: Exception, name: str) -> Cell:
    if is_out_of_memory(error):
        return Cell("out of memory")
    return Cell("error", describe_error(error), failed=name == FIXKIT)
