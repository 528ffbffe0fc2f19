"""Estimates one device's peak memory from a traced step, the optimizer and the sharding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import pluggy
import torch
from torch import Tensor, nn

from fixkit.commands.meta_model import build_model
from fixkit.commands.plan.chunked_loss import chunked_loss_bytes
from fixkit.commands.plan.options import GIB, Setup
from fixkit.commands.plan.recorder import ACTIVATIONS, GRADIENTS, LOGITS, WORKSPACE
from fixkit.commands.plan.repeated_blocks import block_lists
from fixkit.commands.plan.trace import Step, Trace, trace
from fixkit.errors import FixkitError

# Allowances for what no trace on a CPU can see.
PROCESS = 3 * GIB // 4
"""The CUDA context with its libraries' workspaces, or on a CPU the process with torch in it."""
COLLECTIVES = GIB // 2
FRAGMENTATION = {"cuda": 0.05, "cpu": 0.2}
"""Freed memory that the allocator cannot reuse, as a fraction of the peak."""

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Bytes on one device. Each part is at its own largest, so ``peak`` is less than their sum.

    Attributes:
        workspace: Autocast's copies of weights, gradients that are not yet in ``grad``, the
            optimizer's temporaries, DDP's buckets and what FSDP has gathered.
        peak: The most that all tensors take at one moment.
        peak_in: That moment.
        reserve: The allowance for the context, collectives and fragmentation.
    """

    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    logits: int
    workspace: int
    peak: int
    peak_in: str
    reserve: int

    @property
    def total(self) -> int:
        """What the device must have."""
        return self.peak + self.reserve


class Estimator:
    """Estimates setups of the models that ``plugins`` can build, tracing each step only once."""

    def __init__(self, plugins: pluggy.PluginManager) -> None:
        self._plugins = plugins
        self._models: dict[tuple[object, ...], nn.Module] = {}
        self._counts: dict[tuple[object, ...], tuple[int, int, list[Tensor]]] = {}
        self._traces: dict[tuple[nn.Module, nn.Module | None, Step], Trace] = {}

    def model(self, setup: Setup) -> nn.Module:
        """Return the model to train, in the dtype of its forward pass's weights."""
        dtype = _compute_dtype(setup) if setup.shards > 1 else _param_dtype(setup)
        return self._build(setup.model, dtype, setup.lora, setup.checkpointing)

    def lower_bound(self, setup: Setup) -> int:
        """Return a lower bound of the total, which costs no trace."""
        weights, trainable = self._parameters(setup)
        held = nbytes(trainable) + optimizer_state_bytes(_optimizer_name(setup), trainable)
        return weights + held // setup.shards + PROCESS

    def estimate(self, setup: Setup) -> Estimate:
        """Return the memory of a step after the first, when the optimizer has its state."""
        weights, trainable = self._parameters(setup)
        optimizer, shards = _optimizer_name(setup), setup.shards
        gradients = nbytes(trainable) // shards
        state = optimizer_state_bytes(optimizer, trainable) // shards
        buckets = gradients if setup.devices > shards else 0
        step_workspace = (
            buckets + _optimizer_workspace_bytes(optimizer, trainable, setup.device) // shards
        )

        traced = self._trace(setup)
        live = traced.live.copy()
        live[:, GRADIENTS] *= gradients / max(live[-1, GRADIENTS], 1)
        if setup.accumulation > 1:
            live[:, GRADIENTS] = gradients
        live[:, WORKSPACE] += _fsdp_workspace_bytes(self.model(setup)) if shards > 1 else buckets
        chunks = chunked_loss_bytes(traced.heads, setup.fixes.chunk_tokens, setup.device)
        if setup.fixes.chunked and chunks is not None:
            live[:, LOGITS] = 0
            live[traced.loss, LOGITS] = chunks

        moment = int(live.sum(1).argmax())
        pass_peak, peaks = int(live[moment].sum()), live.max(0)
        phase = "forward pass" if moment < traced.loss else "backward pass"
        if gradients + step_workspace > pass_peak:
            phase = "optimizer step"
        elif live[moment, LOGITS] > peaks[LOGITS] / 2:
            phase = "loss"
        peak = weights + state + max(pass_peak, gradients + step_workspace)
        wasted = int(FRAGMENTATION[setup.device] * peak)
        return Estimate(
            weights=weights,
            gradients=gradients,
            optimizer_state=state,
            activations=int(peaks[ACTIVATIONS]),
            logits=int(peaks[LOGITS]),
            workspace=max(int(peaks[WORKSPACE]), step_workspace),
            peak=peak,
            peak_in=phase,
            reserve=PROCESS + COLLECTIVES * (setup.devices > 1) + wasted,
        )

    def _parameters(self, setup: Setup) -> tuple[int, list[Tensor]]:
        """Return the bytes of the weights on a device, and the parameters that are trained."""
        model = self._build(setup.model, _param_dtype(setup), setup.lora, setup.checkpointing)
        key = model, self._teacher(setup), _upcast_dtype(setup)
        if key not in self._counts:
            self._counts[key] = _count_weights(*key)
        shardable, replicated, trainable = self._counts[key]
        return shardable // setup.shards + replicated, trainable

    def _trace(self, setup: Setup) -> Trace:
        step = Step(batch=setup.batch, length=setup.length, device=setup.device)
        model, teacher = self.model(setup), self._teacher(setup)
        if setup.precision.endswith("mixed") or _upcast_dtype(setup):
            step = dataclasses.replace(
                step, autocast=_compute_dtype(setup), trainable=_upcast_dtype(setup)
            )
        if setup.shards > 1:  # FSDP gathers the weights in the dtype that it computes in.
            step = dataclasses.replace(step, trainable=_compute_dtype(setup))
        key = model, teacher, step
        if key not in self._traces:
            try:
                self._traces[key] = trace(model, step, teacher)
            except Exception as error:  # The model's own code runs, and may raise anything.
                raise FixkitError(_untraceable(setup, error)) from error
        return self._traces[key]

    def _teacher(self, setup: Setup) -> nn.Module | None:
        return (
            self._build(setup.teacher, _compute_dtype(setup), None, False)
            if setup.teacher
            else None
        )

    def _build(
        self, source: str, dtype: torch.dtype, lora: int | None, checkpointing: bool
    ) -> nn.Module:
        key = source, dtype, lora, checkpointing
        if key not in self._models:
            self._models[key] = build_model(self._plugins, *key)
        return self._models[key]


def _count_weights(
    model: nn.Module, teacher: nn.Module | None, upcast: torch.dtype | None
) -> tuple[int, int, list[Tensor]]:
    """Return the bytes that FSDP would shard, those that it would not, and what is trained."""
    trainable = [p.detach().to(upcast or p.dtype) for p in model.parameters() if p.requires_grad]
    frozen: list[Tensor] = [p for p in model.parameters() if not p.requires_grad]
    replicated = [
        *model.buffers(),
        *([*teacher.parameters(), *teacher.buffers()] if teacher else []),
    ]
    return nbytes(trainable + frozen), nbytes(replicated), trainable


def _compute_dtype(setup: Setup) -> torch.dtype:
    return _DTYPES[setup.precision[:4]]


def _param_dtype(setup: Setup) -> torch.dtype:
    return _compute_dtype(setup) if setup.precision.endswith("true") else torch.float32


def _upcast_dtype(setup: Setup) -> torch.dtype | None:
    """Return the dtype that the precision fix gives the trainable weights, if it changes them."""
    fixes = setup.fixes
    wanted = {"fp16-true": fixes.upcast, "bf16-true": fixes.bf16_updates == "fp32"}
    return torch.float32 if wanted.get(setup.precision) else None


def _optimizer_name(setup: Setup) -> str:
    if not setup.optimizer.startswith("adamw"):
        return setup.optimizer
    if setup.fixes.optimizer_state == "8bit" or setup.optimizer == "adamw-8bit":
        return "adamw-8bit"
    rounds = setup.fixes.bf16_updates == "stochastic" and setup.precision == "bf16-true"
    return "adamw-stochastic" if rounds and setup.lora is None else setup.optimizer


def _untraceable(setup: Setup, error: Exception) -> str:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".")
    return (
        f"A step of {setup.model} on {setup.batch:,} x {setup.length:,} tokens cannot be traced "
        f"({cause}). Check that the model takes this --length. A model whose shapes depend on "
        "its values, as the experts of transformers 4 do, cannot be planned."
    )


def nbytes(tensors: Sequence[Tensor]) -> int:
    """Return the bytes of ``tensors``."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def optimizer_state_bytes(optimizer: str, trainable: Sequence[Tensor]) -> int:
    """Return the bytes that the optimizer keeps between steps."""
    if optimizer == "adafactor":  # A number for each row and each column of a matrix.
        matrices = (p for p in trainable if p.dim() > 1)
        counts = (p.numel() // p.shape[-1] + p.numel() // p.shape[-2] for p in matrices)
        return 4 * (sum(counts) + sum(p.numel() for p in trainable if p.dim() <= 1))
    if optimizer == "adamw-8bit":  # A scale for each 256 values; small tensors are not quantised.
        large = sum(p.numel() for p in trainable if p.numel() >= 4096)
        return 2 * (large + large // 64 + nbytes([p for p in trainable if p.numel() < 4096]))
    return {"sgd": 0, "sgd-momentum": 1}.get(optimizer, 2) * nbytes(trainable)


def _optimizer_workspace_bytes(optimizer: str, trainable: Sequence[Tensor], device: str) -> int:
    """Return the bytes of the temporaries of one update."""
    largest = max(trainable, key=torch.numel)
    if optimizer == "adamw":
        # On CUDA torch takes every square root at once (foreach); on a CPU, one tensor at a time.
        return nbytes(trainable) if device == "cuda" else 2 * nbytes([largest])
    if optimizer in ("adafactor", "adamw-8bit", "adamw-stochastic"):
        # They work on fp32 copies of one tensor at a time. On CUDA, torchao's step is compiled.
        copies = 1 if device == "cuda" and optimizer != "adafactor" else 3
        return copies * 4 * largest.numel()
    return 0


def _fsdp_workspace_bytes(model: nn.Module) -> int:
    """Return what FSDP holds unsharded, with each block a unit and the rest in the root.

    That is the root, a block, the prefetched next one, and one block's gradients in fp32.
    """
    blocks = [list(block.parameters()) for stack in block_lists(model) for block in stack]
    root = nbytes(list(model.parameters())) - sum(map(nbytes, blocks))
    largest = max(blocks, key=nbytes, default=[])
    return root + 2 * nbytes(largest) + 4 * sum(p.numel() for p in largest if p.requires_grad)
