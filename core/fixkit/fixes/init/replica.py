"""Runs a model's own code on a meta-device replica, to learn its ties, buffers and initialisers."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.common.distributed import Groups, all_gather
from fixkit.common.modules import wrapped_module
from fixkit.common.rng import preserve_rng_state
from fixkit.fixes.init import shards
from fixkit.fixes.init.tensor_refs import TensorRef, by_tensor, tensor_refs


class Replica:
    """Answers what a normally built model would have. Each submodule is rebuilt at most once.

    Args:
        model: The model.
        only_transformers: Whether to run no code but that of transformers itself.
    """

    def __init__(self, model: nn.Module, only_transformers: bool = False) -> None:
        self._model = model
        self._only_transformers = only_transformers
        self._rebuilt: dict[nn.Module, nn.Module | None] = {}

    def ties(self) -> list[list[str]]:
        """Return the groups of parameter names that are tied."""
        return list(self._ties(self._model, ""))

    def buffer_values(self, ref: TensorRef) -> torch.Tensor | None:
        """Return the values that the model's code computes for a buffer, on the CPU, if known."""
        for module, path in self._owners(ref):
            if (rebuilt := self._rebuild(module)) is None:
                continue
            with contextlib.suppress(AttributeError):
                owner = rebuilt.get_submodule(path)
                value = getattr(owner, ref.attr)
                if _fits(value, ref) and meta_replica.agree(ref.module, owner):
                    values = torch.empty(value.shape, dtype=ref.tensor.dtype, device="cpu")
                    return values.copy_(value.detach())
        if self._only_transformers:
            return None
        with meta_replica.dry_run():
            return self._run_initializer(_reset_parameters, ref)

    def initial_values(self, ref: TensorRef) -> torch.Tensor | None:
        """Return starting values for a tensor, on the CPU, if an initialiser sets all of it."""
        if ref.kind != "parameter":
            return self.buffer_values(ref)
        initializers = [
            initializer
            for module, _ in self._owners(ref)
            if meta_replica.is_pretrained(module)
            if callable(initializer := getattr(module, "_init_weights", None))
        ]
        for initializer in (*initializers[:1], _reset_parameters):
            if (values := self._run_initializer(initializer, ref)) is not None:
                return values
        return None

    @functools.cached_property
    def _flattened(self) -> dict[nn.Module, dict[str, torch.Tensor]]:
        """Meta tensors with the shapes of the parameters that FSDP1 has flattened."""
        return {
            module: {a: v.local.new_empty(v.shape, device="meta") for a, v in views.items()}
            for module, views in shards.flat_param_views(self._model).items()
        }

    def _rebuild(self, module: nn.Module) -> nn.Module | None:
        if module not in self._rebuilt:
            wanted = not self._only_transformers or meta_replica.is_transformers_own(module)
            self._rebuilt[module] = meta_replica.build_on_meta(module) if wanted else None
        return self._rebuilt[module]

    def _owners(self, ref: TensorRef) -> Iterator[tuple[nn.Module, str]]:
        """Yield the tensor's module and then its ancestors, each with the path down to it."""
        parts = ref.name.split(".")[:-1]
        chain = [wrapped_module(self._model)]
        for part in parts:
            child = chain[-1]._modules[part]
            assert child is not None
            chain.append(wrapped_module(child))
        for depth in reversed(range(len(chain))):
            yield chain[depth], ".".join(parts[depth:])

    def _ties(self, module: nn.Module, prefix: str) -> Iterator[list[str]]:
        module = wrapped_module(module)
        if next(module.parameters(), None) is None and not self._flattened:
            return
        rebuilt = self._rebuild(module)
        if (tied := self._run_tie_weights(module) if rebuilt is None else rebuilt) is not None:
            for group in by_tensor(ref for ref in tensor_refs(tied) if ref.kind == "parameter"):
                if len(group) > 1:
                    yield [prefix + ref.name for ref in group]
        for name, child in module.named_children():
            if rebuilt is None or name not in rebuilt._modules:  # Added after the constructor.
                yield from self._ties(child, f"{prefix}{name}.")

    def _run_tie_weights(self, module: nn.Module) -> nn.Module | None:
        if self._only_transformers or not hasattr(type(module), "tie_weights"):
            return None
        copy = meta_replica.copy_to_meta(module, self._flattened)
        try:
            with meta_replica.dry_run():
                type(module).tie_weights(copy)  # type: ignore[attr-defined]
        except Exception:  # The user's code. A tie that stays unknown is named by the caller.
            return None
        return copy

    def _run_initializer(
        self, initializer: Callable[[nn.Module], object], ref: TensorRef
    ) -> torch.Tensor | None:
        """Run it on a copy of the tensor's module. Return the tensor if every value was set."""
        like = ref.tensor
        # NaN shows what was skipped. Integers have none, so two different fills must end up equal.
        fills = [float("nan")] if like.is_floating_point() or like.is_complex() else [0, 1]
        results = []
        for fill in fills:
            copy = meta_replica.copy_to_meta(ref.module, self._flattened)
            probe = TensorRef(ref.name, copy, ref.attr, ref.kind)
            values = torch.full(ref.shape, fill, dtype=like.dtype, device="cpu")
            probe.set(nn.Parameter(values, False) if ref.kind == "parameter" else values)
            try:
                initializer(copy)
                result = probe.tensor
            except Exception:  # The user's code, or no such method. The caller names the tensor.
                return None
            if not _fits(result, ref):
                return None
            results.append(result.detach().to("cpu", like.dtype))
        return results[0] if torch.equal(results[0], results[-1]) else None


def first_rank_rng(groups: Groups) -> contextlib.AbstractContextManager[None]:
    """Return a context that draws from the first rank's CPU generator, so all ranks draw alike.

    This call is a collective. Entering the context is not.
    """
    if not groups:
        return contextlib.nullcontext()
    state = next(iter(all_gather(groups, bytes(torch.get_rng_state().tolist())).values()))
    return _rng_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


@contextlib.contextmanager
def _rng_state(state: torch.Tensor) -> Iterator[None]:
    with preserve_rng_state():
        torch.set_rng_state(state)
        yield


def _reset_parameters(module: nn.Module) -> None:
    type(module).reset_parameters(module)  # type: ignore[attr-defined]


def _fits(value: object, ref: TensorRef) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta and value.shape == ref.shape
