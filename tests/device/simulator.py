"""A simulated accelerator: the devices ``sim:0`` and ``sim:1``, in host memory.

Its tensors are plain ``torch.Tensor``s, and each operator runs the CPU's kernel. As on CUDA,
devices do not mix, new memory is junk, autograd has a thread for each device, each device has its
own random numbers, and autocast follows CUDA's lists. ``monitor`` sees every operator.

``install`` cannot be undone, and must come before the process's first backward pass.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import types
from pathlib import Path

import torch
from torch.utils import cpp_extension
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.device import monitor

NAME = "sim"
DEVICE, OTHER_DEVICE = f"{NAME}:0", f"{NAME}:1"

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_METADATA_ONLY = ("as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to")
_TAKE_CPU_INDICES = ("index", "index_put_", "_index_put_impl_")
_libraries = []  # A registration lasts as long as its library.
_generators = [torch.Generator(), torch.Generator()]


@functools.cache
def install():
    """Register the devices with torch."""
    _backend().install()
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    torch.accelerator.empty_cache = torch.sim.empty_cache  # torch's needs a caching allocator.
    _libraries.extend([_kernels(), *_autocast()])


@functools.cache
def _backend():
    """Load backend.cpp, which is built once for each version of it and of torch."""
    source = Path(__file__).with_name("backend.cpp")
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    built = Path(tempfile.gettempdir(), f"fixkit-simulator-{os.getuid()}-{digest}.so")
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        flags = [f"-I{path}" for path in cpp_extension.include_paths()]
        flags += [f"-L{path}" for path in cpp_extension.library_paths()]
        command = ["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", partial, *flags]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
        partial.replace(built)
    backend = ctypes.PyDLL(built)
    backend.move_to_device.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_bool
    backend.point_at.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_bool
    return backend


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _backend().selected_device() if index is None else index


def _device_module():
    """Return ``torch.sim``, which stands for ``torch.cuda``."""

    @contextlib.contextmanager
    def device(chosen):
        before = _index(None)
        module.set_device(chosen)
        try:
            yield
        finally:
            module.set_device(before)

    module = types.ModuleType(NAME)
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: len(_generators)
    module.device, module.current_device = device, lambda: _index(None)
    module.set_device = lambda device: _backend().select_device(_index(device))
    module.default_generators = _generators
    module.manual_seed_all = lambda seed: [one.manual_seed(seed + 1) for one in _generators]
    module.get_rng_state = lambda device=None: _generators[_index(device)].get_state()
    module.set_rng_state = lambda state, device=None: _generators[_index(device)].set_state(state)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.is_current_stream_capturing = monitor.is_capturing
    module.synchronize = lambda device=None: monitor.wait("synchronize")
    module.empty_cache = lambda: None
    return module


def on_host(tensor, writes=False):
    """Return a CPU tensor on the same memory, unseen by the monitor. It does not own the memory."""
    if tensor.is_cpu:
        return tensor
    window = torch.empty(0, dtype=tensor.dtype, device="cpu")
    _backend().point_at(window._cdata, tensor._cdata, writes)
    return window


def _moved(tensor, index, with_values=True):
    if tensor.is_cpu:
        _backend().move_to_device(tensor._cdata, index, with_values)
    return tensor


def _kernels():
    library = torch.library.Library("aten", "IMPL")
    special = {
        "empty.memory_format": functools.partial(_empty, aten.empty.memory_format),
        "empty_strided": functools.partial(_empty, aten.empty_strided.default),
        "resize_": _resize,
        "_copy_from": _copy,
    }
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in {*special, *(name[6:] for name in names if name.startswith("aten::"))}:
        kernel = special.get(name) or functools.partial(_run, name)
        library.impl(name, _unobserved(kernel), "PrivateUse1")
    return library


def _unobserved(kernel):
    """Hide a kernel's own torch calls from dynamo and from modes, as those of C++ are."""

    @torch.compiler.disable
    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            return kernel(*args, **kwargs)

    return call


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _empty(op, *args, device, **kwargs):
    tensor = op(*args, **{**kwargs, "device": "cpu", "pin_memory": False})
    monitor.check_dtype(tensor.dtype)
    return _moved(tensor, _index(device), with_values=False)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        like = torch.empty(size, dtype=tensor.dtype, device="meta")
        needed = like.nbytes + tensor.storage_offset() * tensor.itemsize
        if needed > tensor.untyped_storage().nbytes():
            tensor.untyped_storage().resize_(needed)
        tensor.as_strided_(size, like.stride())
    return tensor


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and target.numel():
        monitor.transfer(to_host=target.is_cpu, non_blocking=non_blocking)
    monitor.launch(lambda: on_host(target, writes=True).copy_(on_host(source)))
    return target


def _run(name, *args, **kwargs):
    """Run the CPU's kernel on the tensors' memory."""
    op = _operator(name)
    if op.is_view or name.partition(".")[0] in _METADATA_ONLY:
        return op.redispatch(_CPU_KEY, *args, **kwargs)
    index = _device_of(name, args, kwargs)
    monitor.check_operator(op, args, kwargs)
    schema = op._schema.arguments
    named = {**dict(zip((one.name for one in schema), args, strict=False)), **kwargs}
    if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        for key in (one.name for one in schema if isinstance(one.type, torch.TensorType)):
            if not isinstance(number := named[key], torch.Tensor):  # Python got it unwrapped.
                like = next(value for value in args if isinstance(value, torch.Tensor))
                named[key] = torch.tensor(number).to(torch.result_type(like, number))
    written = {one.name for one in schema if one.is_write}
    outs = {one.name: named[one.name] for one in schema if one.is_out}

    def compute():
        given = {k: _windows(v, k in written) for k, v in named.items()}
        if "device" in given:
            given["device"] = "cpu"
        # The kernel may resize an output, which it cannot do to a window.
        unsized = [k for k, v in outs.items() if isinstance(v, torch.Tensor) and not v.numel()]
        given.update({k: torch.empty(0, dtype=outs[k].dtype, device="cpu") for k in unsized})
        with _random_numbers_of(index, op):
            result = op(**given)
        for key in unsized:
            on_host(_resize(outs[key], given[key].shape), writes=True).copy_(given[key])
        return result

    returned = op._schema.returns
    if written and all(one.alias_info for one in returned):
        monitor.launch(compute)
        results = [named[one.name] for one in schema if one.is_write][: len(returned)]
        return results[0] if len(results) == 1 else tuple(results) or None
    result = tree_map_only(torch.Tensor, lambda tensor: _moved(tensor, index), compute())
    monitor.record(lambda: _overwrite(result, compute()))
    return result


def _windows(value, writes):
    if isinstance(value, list | tuple):
        return [_windows(item, writes) for item in value]
    return on_host(value, writes) if isinstance(value, torch.Tensor) else value


def _overwrite(old, new):
    for target, source in zip(tree_leaves(old), tree_leaves(new), strict=True):
        if target is not None:
            on_host(target, writes=True).copy_(source)


def _device_of(name, args, kwargs):
    """Return the index of the operator's device. Only a CPU scalar may be elsewhere."""
    if name.partition(".")[0] in _TAKE_CPU_INDICES:
        indices = [one for one in args[1] if one is not None]
        if any(one.is_cpu for one in indices):
            monitor.transfer(to_host=False, non_blocking=False)
        args = args[0], [one for one in indices if not one.is_cpu], *args[2:]
    values = (*args, *kwargs.values())
    flat = (item for v in values for item in (v if isinstance(v, list | tuple) else [v]))
    devices = {t.device for t in flat if isinstance(t, torch.Tensor) and (t.dim() or not t.is_cpu)}
    if len(devices) > 1 or any(device.type != NAME for device in devices):
        raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {devices}")
    return _index(next(iter(devices), kwargs.get("device")))


@contextlib.contextmanager
def _random_numbers_of(index, op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    host_state = torch.get_rng_state()
    torch.set_rng_state(_generators[index].get_state())
    try:
        yield
    finally:
        _generators[index].set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _autocast():
    """Read CUDA's lists of operators from torch's header."""
    others, listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    header = Path(cpp_extension.include_paths()[0], "ATen/autocast_mode.h").read_text()
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE"):
        entries = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        for entry in re.findall(r"_\((.*?)\)", entries):
            name = entry.replace(", ", ".")
            kernel = functools.partial(_cast_and_run, name, policy == "LOWER_PRECISION_FP")
            listed.impl(name, torch.compiler.disable(kernel), "AutocastPrivateUse1")
    return others, listed


def _cast_and_run(name, lower, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if lower else torch.float32

    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible and not tensor.is_cpu else tensor

    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(keys), torch._C.DisableTorchFunction():
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return _operator(name)(*args, **kwargs)
