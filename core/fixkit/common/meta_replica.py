"""Rebuilds a module on the meta device, to see what its own code would have made.

Only a model's code knows its ties and non-persistent buffers. That code is run here on a replica
whose parameters are on the meta device, so it can never touch the model's weights.
"""

import contextlib
import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fixkit.common.modules import wrapped_module
from fixkit.common.rng import preserve_rng_state

_SIMPLE = (bool, int, float, str, type(None), torch.dtype)
_thread = threading.local()


def is_pretrained(module: nn.Module) -> bool:
    """Whether ``module`` is a transformers model, which its config describes in full."""
    return hasattr(type(module), "base_model_prefix") and "config" in vars(module)


def is_transformers_own(module: nn.Module) -> bool:
    """Whether ``module`` is a model of transformers' own code. A subclass may do anything."""
    return is_pretrained(module) and own_class(module).__module__.startswith("transformers.")


def is_building() -> bool:
    """Whether this thread is running a model's code on a replica."""
    return getattr(_thread, "building", False)


def build_on_meta(module: nn.Module) -> nn.Module | None:
    """Build ``module`` anew, with real buffers. None unless it can be built exactly as it was."""
    kind = own_class(module)
    if kind.__module__.startswith(("torch.nn.", "torch.distributed.")):
        return None
    try:
        with _parameters_on_meta():
            arguments = _arguments(module)
            built = None if arguments is None else kind(**copy.deepcopy(arguments))
    except Exception:  # The user's constructor may raise anything; callers name what stays unknown.
        return None
    return built if built is not None and (is_pretrained(module) or agree(module, built)) else None


def copy_to_meta(
    module: nn.Module, flattened: Mapping[nn.Module, Mapping[str, torch.Tensor]]
) -> nn.Module:
    """Copy a module tree without its wrappers or values, so that its methods can run harmlessly.

    Args:
        module: The module. Its constructor is not run.
        flattened: For each module, tensors with the shapes of the parameters that FSDP1 has
            flattened. The copy has those as ordinary parameters.
    """
    module = wrapped_module(module)
    replica = object.__new__(own_class(module))
    own = vars(replica)
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            own[name] = meta_like(value)
        elif name not in ("_is_hf_initialized", "to_empty"):
            own[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for table in (own["_parameters"], own["_buffers"]):
        table.update({name: meta_like(t) for name, t in table.items() if t is not None})
    own["_parameters"].pop("_flat_param", None)
    for name, tensor in flattened.get(module, {}).items():
        own.pop(name, None)
        own["_parameters"][name] = nn.Parameter(meta_like(tensor))
    for name, child in module._modules.items():
        if child is not None:
            replica._modules[name] = copy_to_meta(child, flattened)
    return replica


def agree(module: nn.Module, other: nn.Module) -> bool:
    """Whether two modules have the same value in every simple public attribute that both have."""
    theirs = vars(other)
    return all(
        value == theirs[name]
        for name, value in vars(module).items()
        if name != "training" and not name.startswith("_") and name in theirs
        if isinstance(value, _SIMPLE) and isinstance(theirs[name], _SIMPLE)
    )


def own_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that ``module`` had before FSDP2 gave it another."""
    return next(kind for kind in type(module).__mro__ if not hasattr(kind, "_get_fsdp_state"))


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Run a model's code on the CPU, quietly, and leave the random generators as they were."""
    was_building, _thread.building = is_building(), True
    # A constructor that calls torch.manual_seed seeds the GPU too.
    on_gpu = torch.cuda.is_initialized()
    devices = [torch.device("cuda", torch.cuda.current_device())] if on_gpu else []
    try:
        with preserve_rng_state(devices), warnings.catch_warnings(), torch.device("cpu"):
            warnings.simplefilter("ignore")
            yield
    finally:
        _thread.building = was_building


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> torch.Tensor | None:
        # One that is already there is being tied, and must stay the same object.
        return meta_like(parameter) if is_building() and not parameter.is_meta else None

    hook: Callable[..., Any] = to_meta
    with dry_run(), register_module_parameter_registration_hook(hook):
        yield


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor or parameter like this one, on the meta device."""
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _arguments(module: nn.Module) -> dict[str, Any] | None:
    """Recover the constructor's arguments from the attributes of the same names.

    A default is never assumed: a rotary base that was not kept may well have been another.
    """
    own = vars(module)
    _, *wanted = inspect.signature(type(module).__init__).parameters.values()
    if is_pretrained(module):
        named = wanted and wanted[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        return {wanted[0].name if named else "config": own["config"]}
    if any(map(is_pretrained, module.modules())):
        return None  # Its constructor probably loads or downloads that model.
    arguments = {}
    for parameter in wanted:
        name = parameter.name
        if name == "device":
            arguments[name] = torch.device("cpu")
        elif name in own and not isinstance(own[name], torch.Tensor | nn.Module):
            arguments[name] = own[name]
        else:
            return None
    return arguments
