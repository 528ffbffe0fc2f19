"""Has torchao take the Adam steps that need stochastic rounding or 8-bit state.

Schedulers, scalers and trainers hold the optimizer and patch its ``step``, so it keeps its class
and methods, and gets hooks. Each step is given a closure, which runs the caller's own, updates the
chosen parameters and hides their gradients. The optimizer then passes over them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fixkit.fixes.precision import ao
from fixkit.fixes.precision.shards import is_plain, local, spread_like

_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # Whether each is signed.
_UNSUPPORTED = ("maximize", "capturable", "differentiable")
_COMPOSER = "composer.optim.decoupled_weight_decay.DecoupledAdamW"
_TORCH = ("torch.optim.adam.Adam", "torch.optim.adamw.AdamW")

_Group = dict[str, Any]


def obstacle(optimizer: Optimizer) -> str | None:
    """Say why torchao's step could not stand in for this optimizer's, if that is so."""
    name = type(optimizer).__name__
    if _stepping_class(optimizer) not in (*_TORCH, _COMPOSER):
        return f"The optimizer is {name}, not torch's Adam or AdamW or Composer's DecoupledAdamW."
    for option in _UNSUPPORTED:
        if any(group.get(option) for group in optimizer.param_groups):
            return f"The optimizer is {name} with {option}=True."
    return None


class Takeover:
    """The hooks on one optimizer. They stay for its life, as its state needs them.

    Attributes:
        stochastic: Whether bf16 parameters are rounded stochastically.
        eight_bit: Whether the moments of large parameters are kept in 8 bits.
        sharded: Whether saved moments must stay on their device, for FSDP to gather them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.stochastic = self.eight_bit = self.sharded = False
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._step = 0
        optimizer.register_step_pre_hook(self)
        after = optimizer.register_step_post_hook(self._show_gradients)
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(after.id, last=False)
        optimizer.register_state_dict_post_hook(self._save_plainly, prepend=True)

    @staticmethod
    def of(optimizer: Optimizer) -> "Takeover | None":
        """Return the hooks that the optimizer already has, if any."""
        hooks = vars(optimizer).get("_optimizer_step_pre_hooks", {}).values()
        return next((hook for hook in hooks if isinstance(hook, Takeover)), None)

    def start(self, optimizer: Optimizer) -> None:
        """Bring the state that exists, as after a resume, into the form that is now asked for."""
        states = {p: state for p, state in optimizer.state.items() if "step" in state}
        with torch.no_grad():
            for parameter, state in states.items():
                self._reform(parameter, state)
        self._step = max((int(state["step"]) for state in states.values()), default=0)

    def rounds(self, parameter: Tensor) -> bool:
        return self.stochastic and parameter.dtype == torch.bfloat16 and is_plain(parameter)

    def packs(self, parameter: Tensor) -> bool:
        is_usable = self.eight_bit and parameter.is_floating_point() and is_plain(parameter)
        return is_usable and ao.block_size(local(parameter)) is not None

    def __call__(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        own: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def closure() -> Any:
            loss = None if own is None else own()
            with torch.no_grad():
                torch.compiler.disable(self._update)(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure}

    def _update(self, optimizer: Optimizer) -> None:
        self._hidden = []
        # A scaler leaves it to a fused optimizer to unscale, and to skip.
        skip, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
        is_skipped = skip is not None and bool(skip)
        self._step += not is_skipped
        chosen = [list(self._chosen(group)) for group in optimizer.param_groups]
        rounded = [local(p) for parameters in chosen for p in parameters if self.rounds(p)]
        with ao.same_noise_on_every_rank(rounded, self._step):
            for group, parameters in zip(optimizer.param_groups, chosen, strict=True):
                if parameters and not is_skipped:
                    self._update_group(optimizer, group, parameters, scale)
        for parameters in chosen:
            for parameter in parameters:
                assert parameter.grad is not None
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def _chosen(self, group: _Group) -> Iterator[Tensor]:
        for parameter in group["params"]:
            is_dense = parameter.grad is not None and not parameter.grad.is_sparse
            if is_dense and (self.rounds(parameter) or self.packs(parameter)):
                yield parameter

    def _update_group(
        self, optimizer: Optimizer, group: _Group, parameters: list[Tensor], scale: Tensor | None
    ) -> None:
        states = {}
        for parameter in parameters:
            assert parameter.grad is not None
            state = optimizer.state[parameter]
            if not state:
                on_device = group.get("fused") or _stepping_class(optimizer) == _COMPOSER
                device = parameter.device if on_device else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state.update(dict.fromkeys(_MOMENTS))
                if group["amsgrad"]:  # torchao's step fails on a maximum in 8 bits.
                    state["max_exp_avg_sq"] = torch.zeros_like(parameter)
            self._reform(parameter, state)
            part, gradient = local(parameter).detach(), local(parameter.grad)
            if scale is not None:
                gradient.div_(scale.to(gradient.device))
            part.grad = gradient.to(part.dtype)
            states[part] = {key: local(value) for key, value in state.items()}

        decay, is_composer = group["weight_decay"], _stepping_class(optimizer) == _COMPOSER
        if is_composer and decay:  # Its decay follows the schedule, but not the size of the rate.
            decay /= float(group["initial_lr"] or group["lr"] or 1)
        options = {
            "lr": float(group["lr"]),
            "betas": tuple(float(beta) for beta in group["betas"]),
            "eps": group["eps"],
            "weight_decay": decay,
            "amsgrad": group["amsgrad"],
        }
        decoupled = isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")
        ao.adam_step(states, options, decoupled=bool(decoupled), stochastic=self.stochastic)

    def _reform(self, parameter: Tensor, state: dict[str, Any]) -> None:
        """Give each moment the form that it should have. One that is None becomes zeros."""
        packs = self.packs(parameter)
        for key in _MOMENTS.keys() & state.keys():
            moment = state[key]
            if packs and not ao.is_8bit(moment):
                values = None if moment is None else local(moment)
                state[key] = ao.in_8_bits(local(parameter), values, signed=_MOMENTS[key])
            elif not packs and ao.is_8bit(moment):
                state[key] = spread_like(moment.dequantize(parameter.dtype), parameter)
            elif moment is None:
                state[key] = torch.zeros_like(parameter)

    def _show_gradients(self, *_: Any) -> None:
        hidden, self._hidden = self._hidden, []
        for parameter, gradient in hidden:
            parameter.grad = gradient

    def _save_plainly(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A checkpoint gets the state that the optimizer would have had on its own."""
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                if (state := saved["state"].get(number)) is not None:
                    saved["state"][number] = {
                        key: self._plain(value, parameter) for key, value in state.items()
                    }

    def _plain(self, value: Any, parameter: Tensor) -> Any:
        if not ao.is_8bit(value):
            return value
        values = value.dequantize(parameter.dtype)
        is_sharded = self.sharded or local(parameter) is not parameter
        return spread_like(values, parameter) if is_sharded else values.cpu()


def _stepping_class(optimizer: Optimizer) -> str:
    """The class that wrote the ``step`` in use. torch copies it onto subclasses, name and all."""
    step = type(optimizer).step
    return f"{step.__module__}.{step.__qualname__.rpartition('.')[0]}"
