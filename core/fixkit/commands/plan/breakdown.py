"""Where the memory of a live run goes. It allocates no tensor."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from fixkit.commands.plan import state
from fixkit.commands.plan.recorder import ACTIVATIONS, LOGITS, WORKSPACE
from fixkit.commands.plan.trace import Step, trace
from fixkit.commands.plan.view import size
from fixkit.fixes.loss.deferred.install import find_heads
from fixkit.fixes.precision.policy import innermost, is_quantised
from fixkit.run import Run


def breakdown(run: Run, error: BaseException) -> str:
    """Return the table for the error's text: counted where tensors exist, and else estimated."""
    models = [run.model, *(model for _, model in run.companions)]
    weights = [t for model in models for t in (*model.parameters(), *model.buffers())]
    trainable = [_local(p) for p in run.model.parameters() if p.requires_grad]
    made = [_local(p.grad) for p in run.model.parameters() if p.grad is not None]
    rows = [
        ("weights", _size(weights), ""),
        ("gradients", _size(trainable), f"{size(_size(made))} made so far"),
        _optimizer_row(run),
    ]
    options, shape = "", _batch_shape(error)
    unknown = "the batch was not found" if shape is None else "this model cannot be traced"
    if shape is not None:
        options = f" --batch {shape[0]} --length {shape[1]}"
        with contextlib.suppress(Exception):  # The model's own code runs, and may raise anything.
            rows += _traced_rows(run, *shape) if _is_safe_to_trace(run) else []
    lines = [f"  {name:16}{size(count):>10}  {note}".rstrip() for name, count, note in rows]
    if len(rows) == 3:
        lines.append(f"  activations and logits are not known: {unknown}")
    advice = f"For changes that would fit, run: fixkit plan MODEL{options}"
    return "\n".join(["what a step needs on this device, each part at its largest", *lines, advice])


def _optimizer_row(run: Run) -> tuple[str, int, str]:
    made = expected = 0
    for optimizer in map(innermost, run.optimizers):
        values = (value for entry in optimizer.state.values() for value in entry.values())
        present = _size(value for value in values if isinstance(value, Tensor))
        groups = optimizer.param_groups
        held = [_local(p) for group in groups for p in group["params"] if p.requires_grad]
        name = type(optimizer).__name__.lower()
        kind = "sgd-momentum" if groups[0].get("momentum") else "sgd"
        if "adam" in name:
            few_bits = "bit" in name or getattr(getattr(optimizer, "args", 0), "optim_bits", 0) == 8
            packs = run.config.precision.enabled and run.config.precision.optimizer_state == "8bit"
            kind = "adamw-8bit" if few_bits or packs else "adamw"
        made += present
        expected += max(present, state.optimizer_state(kind, held))
    return "optimizer state", expected, f"{size(made)} made so far"


def _is_safe_to_trace(run: Run) -> bool:
    """A copy of these would talk to the other ranks, or hand fake tensors to a native kernel."""
    return run.sharding != "deepspeed" and not any(
        is_quantised(module) or type(module).__name__ == "FullyShardedDataParallel"
        for module in run.model.modules()
    )


def _traced_rows(run: Run, batch: int, length: int) -> list[tuple[str, int, str]]:
    device = "cpu" if next(run.model.parameters()).device.type == "cpu" else "cuda"
    step = Step(batch=batch, length=length, device=device, autocast=run.autocast)
    traced = trace(_language_model(run.model), step)
    most = traced.live.max(0)
    chunks = state.chunked_loss(traced.heads, run.config.loss.chunk_tokens, device)
    # The loss fix warns whenever it steps aside or has to compute the full logits.
    warned = any(f.fix == "loss" and f.status == "warning" for f in run.report.findings)
    logits = ("logits", int(most[LOGITS]), "estimated, in full")
    if run.config.loss.enabled and chunks is not None:
        if warned:
            logits = (*logits[:2], f"if in full, and {size(chunks)} in chunks: see the report")
        else:
            logits = ("logits", chunks, f"in chunks; {size(most[LOGITS])} without fixkit")
    return [
        ("activations", int(most[ACTIVATIONS]), f"estimated for {batch:,} x {length:,} tokens"),
        logits,
        ("workspace", int(most[WORKSPACE]), "casts of weights, gradients on their way"),
    ]


def _language_model(model: nn.Module) -> nn.Module:
    """Return the model inside a trainer's own module, which takes batches in its own way."""
    declaring = (m for m in model.modules() if hasattr(type(m), "get_output_embeddings"))
    return next((module for module in declaring if find_heads(module, None)), model)


def _batch_shape(error: BaseException) -> tuple[int, int] | None:
    """Find the batch among the variables of the failed calls. Watching for it would cost time."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    frames += [frame for frame, _ in traceback.walk_stack(frames[-1])] if frames else []
    for frame in frames:
        variables = dict(frame.f_locals)
        for holder in (variables, *map(variables.get, ("batch", "inputs", "kwargs"))):
            ids = holder.get("input_ids") if isinstance(holder, Mapping) else None
            if isinstance(ids, Tensor) and ids.dim() == 2:
                return ids.shape[0], ids.shape[1]
    return None


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a sharded tensor."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))


def _size(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in map(_local, {id(tensor): tensor for tensor in tensors}.values()):
        if hasattr(tensor, "__tensor_flatten__"):  # Quantised: its dtype is not how it is stored.
            total += _size(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        else:
            total += state.size_of([tensor])
    return total
