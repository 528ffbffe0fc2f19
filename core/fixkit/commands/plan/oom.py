"""The table that is added to an out-of-memory error. Making it allocates no tensor."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from fixkit.commands.plan.chunked_loss import chunked_loss_bytes
from fixkit.commands.plan.estimate import nbytes, optimizer_state_bytes
from fixkit.commands.plan.output import format_size
from fixkit.commands.plan.recorder import ACTIVATIONS, LOGITS, WORKSPACE
from fixkit.commands.plan.trace import Step, trace
from fixkit.common.optimizers import optimizer_params, unwrap_optimizer
from fixkit.common.rng import preserve_rng_state
from fixkit.common.tensors import local_shard
from fixkit.fixes.loss.deferred.install import deferring_heads, find_heads
from fixkit.fixes.precision.mixed_dtype import is_quantized_layer
from fixkit.fixes.precision.torchao_adam import OPTIMIZER_STATE, requested_keys
from fixkit.run import Run


def memory_breakdown(run: Run, error: BaseException) -> str:
    """Return the table for the error's text: counted where tensors exist, and else estimated."""
    models = [run.model, *(model for _, model in run.companions)]
    weights = [t for model in models for t in (*model.parameters(), *model.buffers())]
    trainable = [local_shard(p) for p in run.model.parameters() if p.requires_grad]
    made = [local_shard(p.grad) for p in run.model.parameters() if p.grad is not None]
    rows = [
        ("weights", _local_bytes(weights), ""),
        ("gradients", _local_bytes(trainable), f"{format_size(_local_bytes(made))} made so far"),
        _optimizer_row(run),
    ]
    options, shape = "", _batch_shape(error)
    unknown = "the batch was not found" if shape is None else "this model cannot be traced"
    if shape is not None:
        options = f" --batch {shape[0]} --length {shape[1]}"
        # The model's own code runs, and may raise anything. The run may yet retry the step.
        with contextlib.suppress(Exception), preserve_rng_state():
            rows += _traced_rows(run, *shape) if _is_safe_to_trace(run) else []
    lines = [f"  {name:16}{format_size(count):>10}  {note}".rstrip() for name, count, note in rows]
    if len(rows) == 3:
        lines.append(f"  activations and logits are not known: {unknown}")
    advice = f"For changes that would fit, run: fixkit plan MODEL{options}"
    return "\n".join(["what a step needs on this device, each part at its largest", *lines, advice])


def _optimizer_row(run: Run) -> tuple[str, int, str]:
    settings = run.config.precision
    made = expected = 0
    for optimizer in map(unwrap_optimizer, run.optimizers):
        values = (value for entry in optimizer.state.values() for value in entry.values())
        present = _local_bytes(value for value in values if isinstance(value, Tensor))
        held = [local_shard(p) for p in optimizer_params([optimizer]) if p.requires_grad]
        name = type(optimizer).__name__.lower()
        kind = "sgd-momentum" if optimizer.param_groups[0].get("momentum") else "sgd"
        if "adam" in name:
            is_8bit = "bit" in name or getattr(getattr(optimizer, "args", 0), "optim_bits", 0) == 8
            is_8bit |= OPTIMIZER_STATE in requested_keys(settings) and run.policy.mode == "fix"
            kind = "adamw-8bit" if is_8bit else "adamw"
        made += present
        expected += max(present, optimizer_state_bytes(kind, held))
    return "optimizer state", expected, f"{format_size(made)} made so far"


def _is_safe_to_trace(run: Run) -> bool:
    """A copy of these would run collectives, or hand fake tensors to a native kernel."""
    return run.sharding != "deepspeed" and not any(
        is_quantized_layer(module) or type(module).__name__ == "FullyShardedDataParallel"
        for module in run.model.modules()
    )


def _traced_rows(run: Run, batch: int, length: int) -> list[tuple[str, int, str]]:
    device = "cpu" if next(run.model.parameters()).device.type == "cpu" else "cuda"
    step = Step(batch=batch, length=length, device=device, autocast=run.autocast)
    traced = trace(_language_model(run.model), step)
    peaks = traced.live.max(0)
    chunks = chunked_loss_bytes(traced.heads, run.config.loss.chunk_tokens, device)
    logits = ("logits", int(peaks[LOGITS]), "estimated, in full")
    if run.config.loss.enabled and not run.policy.observes and chunks is not None:
        if not deferring_heads(run.model):
            logits = (
                *logits[:2],
                f"if in full, and {format_size(chunks)} in chunks: see the report",
            )
        else:
            logits = ("logits", chunks, f"in chunks; {format_size(peaks[LOGITS])} without fixkit")
    return [
        ("activations", int(peaks[ACTIVATIONS]), f"estimated for {batch:,} x {length:,} tokens"),
        logits,
        ("workspace", int(peaks[WORKSPACE]), "casts of weights, temporary gradients"),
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


def _local_bytes(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in map(local_shard, {id(tensor): tensor for tensor in tensors}.values()):
        if hasattr(tensor, "__tensor_flatten__"):  # Quantised: its dtype is not how it is stored.
            total += _local_bytes(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        else:
            total += nbytes([tensor])
    return total
