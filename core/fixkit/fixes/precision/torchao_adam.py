"""Stochastic rounding and 8-bit state for the user's own Adam, through torchao's step.

Schedulers, scalers and trainers hold the optimizer and patch its ``step``, so it keeps its class
and methods, and gets hooks. Each step is given a closure, which runs the caller's own, has torchao
update the affected parameters, and sets their ``grad`` to None so that the optimizer skips them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fixkit.common.optimizers import optimizer_params, step_was_skipped, unwrap_optimizer
from fixkit.common.rng import seeded
from fixkit.common.tensors import is_dense, is_dtensor, local_shard
from fixkit.errors import FixkitError
from fixkit.fixes.precision.need import COMPOSER_ADAM, TORCH_ADAMS, step_class
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.fixes.precision.config import PrecisionConfig
    from fixkit.run import Run

BF16_UPDATES, OPTIMIZER_STATE = "precision.bf16_updates", "precision.optimizer_state"

_VALUES = {BF16_UPDATES: "stochastic", OPTIMIZER_STATE: "8bit"}
_MOMENT_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False}
_UNSUPPORTED_OPTIONS = ("maximize", "capturable", "differentiable")
_MIN_8BIT_NUMEL = 4096  # Below this, the quantization map costs more than 8 bits save.
_SEED = 0x5EED_0000

_ParamGroup = dict[str, Any]


def requested_keys(settings: PrecisionConfig) -> list[str]:
    """Return the config keys whose values need torchao."""
    wanted = {
        BF16_UPDATES: settings.bf16_updates == "stochastic",
        OPTIMIZER_STATE: settings.optimizer_state == "8bit",
    }
    return [key for key, is_wanted in wanted.items() if is_wanted and settings.enabled]


def require_torchao(key: str) -> None:
    """Raise a ``FixkitError`` that names the config key, unless torchao works here."""
    try:
        from torchao.optim.subclass_8bit import OptimState8bit  # noqa: F401
    except (ImportError, AttributeError, RuntimeError, OSError) as error:
        raise FixkitError(
            f"{key} needs torchao, which could not be imported: {error}. Install a release "
            f"of torchao that was made for torch {torch.__version__} (fixkit's extra 'optim'), "
            "or set it to keep."
        ) from error
    if not hasattr(torch.compiler, "set_stance"):
        raise FixkitError(f"{key} needs torch 2.6 or later. Upgrade it, or set it to keep.")


def convert_optimizers(run: Run) -> list[Finding]:
    """Convert the optimizers in place. Called again with other settings, it follows those."""
    keys, findings = requested_keys(run.config.precision), []
    if not run.policy.allows("changed_result"):
        keys, findings = [], [_refused_by_mode(run, key) for key in keys]
    if keys and run.sharding == "deepspeed":
        return [_skipped(key, "deepspeed", "DeepSpeed manages the optimizer.") for key in keys]
    if keys and not run.optimizers:
        return [_skipped(key, "no optimizer", "The trainer exposes no optimizer.") for key in keys]
    rounded: list[Tensor] = []
    quantized: list[Tensor] = []
    converted: list[Tensor] = []
    for optimizer in map(unwrap_optimizer, run.optimizers):
        hooks = TorchaoStepHooks.of(optimizer)
        if hooks is None and not keys:
            continue
        trainable = [p for p in optimizer_params([optimizer]) if p.requires_grad]
        has_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in trainable)
        wanted = [key for key in keys if key == OPTIMIZER_STATE or has_bf16]
        if wanted and hooks is None:
            if (reason := _unsupported_reason(optimizer)) is not None:
                findings += [_skipped(key, *reason) for key in wanted]
                continue
            require_torchao(wanted[0])
            hooks = TorchaoStepHooks(optimizer)
        if hooks is not None:
            hooks.stochastic, hooks.eight_bit = BF16_UPDATES in keys, OPTIMIZER_STATE in keys
            hooks.sharded = run.sharding == "fsdp"
            hooks.convert_existing_state(optimizer)
            rounded += filter(hooks.rounds_stochastically, trainable)
            quantized += filter(hooks.has_8bit_state, trainable)
            converted += trainable

    where = " on this rank" if run.sharding == "fsdp" else ""
    if rounded:
        seen = f"{_local_numel(rounded):,} trainable parameters{where} are bf16."
        done = "Their updates are rounded stochastically, so none is lost on average."
        findings.append(_fixed(BF16_UPDATES, seen, done))
    if quantized:
        seen = f"Adam keeps moments for {_local_numel(converted):,} parameters{where}."
        done = f"Those of {_local_numel(quantized):,} are in 8 bits."
        findings.append(_fixed(OPTIMIZER_STATE, seen, done))
    elif converted and OPTIMIZER_STATE in keys:
        seen = "No tensor has a size that suits 8-bit blocks."
        findings.append(_skipped(OPTIMIZER_STATE, "tensor sizes", seen))
    return findings


def has_local_values(parameter: Tensor) -> bool:
    """False for meta, quantised and other special tensors, and for a shard that is empty."""
    values = local_shard(parameter).data
    return is_dense(values) and values.numel() > 0 and not values.is_meta


class TorchaoStepHooks:
    """The hooks on one optimizer. They are never removed, as its 8-bit state needs them.

    Attributes:
        stochastic: Whether bf16 parameters are rounded stochastically.
        eight_bit: Whether the moments of large parameters are kept in 8 bits.
        sharded: Whether saved moments must stay on their device, for FSDP to gather them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.stochastic = self.eight_bit = self.sharded = False
        self._hidden_grads: list[tuple[Tensor, Tensor]] = []
        self._step = 0
        optimizer.register_step_pre_hook(self)
        handle = optimizer.register_step_post_hook(self._restore_grads)
        post_hooks: Any = optimizer._optimizer_step_post_hooks
        post_hooks.move_to_end(handle.id, last=False)
        optimizer.register_state_dict_post_hook(self._dequantize_state_dict, prepend=True)

    @staticmethod
    def of(optimizer: Optimizer) -> TorchaoStepHooks | None:
        """Return the hooks that the optimizer already has, if any."""
        hooks = vars(optimizer).get("_optimizer_step_pre_hooks", {}).values()
        return next((hook for hook in hooks if isinstance(hook, TorchaoStepHooks)), None)

    def convert_existing_state(self, optimizer: Optimizer) -> None:
        """Quantize or dequantize the moments that exist, as they do after a resume."""
        states = {p: state for p, state in optimizer.state.items() if "step" in state}
        with torch.no_grad():
            for parameter, state in states.items():
                self._convert_moments(parameter, state)
        self._step = max((int(state["step"]) for state in states.values()), default=0)

    def rounds_stochastically(self, parameter: Tensor) -> bool:
        """Whether this parameter's updates are rounded stochastically."""
        return self.stochastic and parameter.dtype == torch.bfloat16 and has_local_values(parameter)

    def has_8bit_state(self, parameter: Tensor) -> bool:
        """Whether this parameter's moments are kept in 8 bits."""
        is_usable = self.eight_bit and parameter.is_floating_point() and has_local_values(parameter)
        return is_usable and _block_size(local_shard(parameter)) is not None

    def __call__(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def closure() -> Any:
            loss = None if given is None else given()
            with torch.no_grad():
                torch.compiler.disable(self._update)(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure}

    def _update(self, optimizer: Optimizer) -> None:
        self._hidden_grads = []
        # A scaler leaves it to a fused optimizer to unscale, and to skip the step.
        is_skipped, scale = step_was_skipped(optimizer), getattr(optimizer, "grad_scale", None)
        self._step += not is_skipped
        affected = [list(self._affected_params(group)) for group in optimizer.param_groups]
        rounded = [p for params in affected for p in params if self.rounds_stochastically(p)]
        # Replicas that rounded differently would drift apart.
        with seeded(_SEED + self._step, (local_shard(p).device for p in rounded)):
            for group, parameters in zip(optimizer.param_groups, affected, strict=True):
                if parameters and not is_skipped:
                    self._update_group(optimizer, group, parameters, scale)
        for parameters in affected:
            for parameter in parameters:
                assert parameter.grad is not None
                self._hidden_grads.append((parameter, parameter.grad))
                parameter.grad = None

    def _affected_params(self, group: _ParamGroup) -> Iterator[Tensor]:
        for parameter in group["params"]:
            if parameter.grad is None or parameter.grad.is_sparse:
                continue
            if self.rounds_stochastically(parameter) or self.has_8bit_state(parameter):
                yield parameter

    def _update_group(
        self, optimizer: Optimizer, group: _ParamGroup, params: list[Tensor], scale: Tensor | None
    ) -> None:
        is_composer = step_class(type(optimizer)) == COMPOSER_ADAM
        decoupled = isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")
        decay = group["weight_decay"]
        if is_composer and decay:  # Composer scales the decay by lr / initial_lr, torchao by lr.
            decay /= float(group["initial_lr"] or group["lr"] or 1)
        devices = {local_shard(parameter).device for parameter in params}
        scalars = {device: _hyperparameters(group, decay, device) for device in devices}
        for parameter in params:
            assert parameter.grad is not None
            state = optimizer.state[parameter]
            if not state:
                device = parameter.device if group.get("fused") or is_composer else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state.update(dict.fromkeys(_MOMENT_IS_SIGNED))
                if group["amsgrad"]:  # torchao's step fails on a maximum in 8 bits.
                    state["max_exp_avg_sq"] = torch.zeros_like(parameter)
            self._convert_moments(parameter, state)
            shard, gradient = local_shard(parameter).detach(), local_shard(parameter.grad)
            if scale is not None:
                gradient.div_(scale.to(gradient.device))
            local_state = {key: local_shard(value) for key, value in state.items()}
            options = *scalars[shard.device], bool(decoupled), self.rounds_stochastically(parameter)
            _torchao_step(shard, gradient, local_state, *options)

    def _convert_moments(self, parameter: Tensor, state: dict[str, Any]) -> None:
        """Quantize or dequantize each moment, as the settings ask. None becomes zeros."""
        wants_8bit = self.has_8bit_state(parameter)
        for key in _MOMENT_IS_SIGNED.keys() & state.keys():
            moment = state[key]
            if wants_8bit and not _is_8bit(moment):
                state[key] = _quantize(moment, parameter, signed=_MOMENT_IS_SIGNED[key])
            elif not wants_8bit and _is_8bit(moment):
                state[key] = _sharded_like(moment.dequantize(parameter.dtype), parameter)
            elif moment is None:
                state[key] = torch.zeros_like(parameter)

    def _restore_grads(self, *_: Any) -> None:
        hidden, self._hidden_grads = self._hidden_grads, []
        for parameter, gradient in hidden:
            parameter.grad = gradient

    def _dequantize_state_dict(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A checkpoint gets the state that the optimizer would have without fixkit."""
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved_group["params"], strict=True):
                if (state := saved["state"].get(index)) is not None:
                    saved["state"][index] = {
                        key: self._dequantize(value, parameter) for key, value in state.items()
                    }

    def _dequantize(self, value: Any, parameter: Tensor) -> Any:
        if not _is_8bit(value):
            return value
        values = value.dequantize(parameter.dtype)
        is_shard = self.sharded or is_dtensor(parameter)
        return _sharded_like(values, parameter) if is_shard else values.cpu()


def _unsupported_reason(optimizer: Optimizer) -> tuple[str, str] | None:
    """If torchao's step cannot replace this optimizer's, say why: in brief, and in a sentence."""
    name = type(optimizer).__name__
    if step_class(type(optimizer)) not in (*TORCH_ADAMS, COMPOSER_ADAM):
        supported = "torch's Adam or AdamW or Composer's DecoupledAdamW"
        return name, f"The optimizer is {name}, not {supported}."
    for option in _UNSUPPORTED_OPTIONS:
        if any(group.get(option) for group in optimizer.param_groups):
            return f"{name} with {option}", f"The optimizer is {name} with {option}=True."
    return None


def _fixed(key: str, seen: str, done: str = "") -> Finding:
    return Finding("precision", "fixed", seen, done, key, _VALUES[key], "changed_result")


def _refused_by_mode(run: Run, key: str) -> Finding:
    return run.policy.decide(_fixed(key, f"{key} is {_VALUES[key]}."), "apply it")


def _skipped(key: str, cause: str, reason: str) -> Finding:
    if key == BF16_UPDATES:
        seen, done = "bf16 updates are not rounded stochastically.", f"Set {key} to fp32 instead."
    else:
        seen, done = "The optimizer's state is not put in 8 bits.", "It is left as it is."
    topic = f"{_VALUES[key]} skipped: {cause}"
    return Finding("precision", "warning", f"{seen} {reason}", done, key, topic)


def _torchao_step(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], *options: Any
) -> None:
    """Update one tensor. Each moment stays quantized or not, as it is."""
    from torchao.optim.adam import single_param_adam

    state["step"] += 1
    moments = (state["exp_avg"], state["exp_avg_sq"], state.get("max_exp_avg_sq"))
    step = single_param_adam
    if _can_compile(weight.device):
        step = _8bit_step if _is_8bit(moments[0]) else step
        step = torch.compile(step, fullgraph=True, dynamic=False)
    with torch._dynamo.utils.disable_cache_limit():  # There is one graph for each shape.
        step(weight, gradient, state["step"], *moments, *options)


def _8bit_step(
    weight: Tensor, gradient: Tensor, step: Tensor, first: Any, second: Any, *options: Any
) -> None:
    """torchao's step for betas that are tensors, which its 8-bit moments do not take."""
    from torchao.optim.adam import single_param_adam

    moments = first.dequantize(), second.dequantize()
    single_param_adam(weight, gradient, step, *moments, *options)
    first.copy_(moments[0])
    second.copy_(moments[1])


def _hyperparameters(group: _ParamGroup, decay: float, device: torch.device) -> list[Any]:
    """Schedulers change any of these. A compiled step would be compiled anew for each float."""
    others = (*group["betas"], decay, group["eps"])
    convert: Any = functools.partial(_scalar, device=device) if _can_compile(device) else float
    return [_scalar(group["lr"], device), *map(convert, others)]


def _scalar(value: float | Tensor, device: torch.device) -> Tensor:
    """Return a hyperparameter as an fp32 tensor on ``device``, without a host sync."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.detach().reshape(()).to(device, torch.float32)
    return torch.full((), float(value), dtype=torch.float32, device=device)


def _can_compile(device: torch.device) -> bool:
    """Inductor needs Triton for a GPU. For others it needs a C++ compiler, or is a prototype."""
    from torch.utils._triton import has_triton

    return device.type in ("cuda", "xpu") and has_triton()


def _block_size(values: Tensor) -> int | None:
    """Return how many of these values get one scale, or None if 8 bits do not suit them."""
    count = values.numel()
    if count < _MIN_8BIT_NUMEL or not values.is_contiguous():
        return None
    sizes = (*range(256, 31, -1), *range(257, 2049))
    return next((size for size in sizes if not count % size), None)


def _is_8bit(moment: object) -> bool:
    return type(moment).__name__ == "OptimState8bit"


def _quantize(moment: Tensor | None, parameter: Tensor, *, signed: bool) -> Tensor:
    """Return this rank's shard of ``moment``, or else zeros, in 8 bits."""
    from torchao.optim.subclass_8bit import OptimState8bit

    shard = local_shard(parameter)
    zeros: Tensor = OptimState8bit.zeros(shard.shape, signed, _block_size(shard), shard.device)
    if moment is None:
        return zeros
    return zeros.copy_(local_shard(moment).to(shard.device).float().contiguous())


def _sharded_like(shard: Tensor, parameter: Any) -> Tensor:
    """If ``parameter`` is a DTensor, return ``shard`` as one with the same placements."""
    if not is_dtensor(parameter):
        return shard
    dtensor: Tensor = type(parameter).from_local(
        shard,
        parameter.device_mesh,
        parameter.placements,
        run_check=False,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    return dtensor.to(shard.device)  # from_local moves an offloaded shard to the mesh's device.


def _local_numel(parameters: Sequence[Tensor]) -> int:
    return sum(local_shard(parameter).numel() for parameter in parameters)
