"""What the simulated accelerator notices: host syncs, graph capture, and the limits of MPS."""

import contextlib
import functools
import sys
from pathlib import Path

import torch
import torchgen
import yaml

_RETURN_TO_HOST = ("_local_scalar_dense", "equal")
_INDEXING = ("index", "index_put_", "_index_put_impl_")
_INTERNAL = ("torch", "contextlib", "tests.device.simulator", __name__, "fixkit.common.host_sync")

_syncs = None
_graph = None
_is_mps = False


@contextlib.contextmanager
def counting_syncs():
    """Yield a list that gets the module and line of each wait for the device."""
    global _syncs
    _syncs = []
    try:
        yield _syncs
    finally:
        _syncs = None


def in_fixkit(syncs):
    return [place for place in syncs if place.startswith("fixkit")]


class Graph:
    """As ``torch.cuda.CUDAGraph``, but the captured operators also run while they are captured."""

    def __init__(self):
        self.kernels = []

    @contextlib.contextmanager
    def capture(self):
        global _graph
        _graph, self.refused = self, []
        try:
            yield
        finally:
            _graph = None
        # As on CUDA, it does not help to catch the error.
        assert not self.refused, f"The capture was invalidated at {self.refused}"

    def replay(self):
        with torch.no_grad():
            for kernel in self.kernels:
                kernel()


def is_capturing():
    return _graph is not None


@contextlib.contextmanager
def as_on_mps():
    """Refuse float64, and each operator that torch's own table gives no kernel for MPS."""
    global _is_mps
    _is_mps = True
    try:
        yield
    finally:
        _is_mps = False


def wait(cause):
    """Note that the host waits for the device."""
    if _graph is not None:
        _graph.refused.append(_caller())
        raise RuntimeError(f"{cause}: operation not permitted when stream is capturing")
    if _syncs is not None:
        _syncs.append(f"{_caller()} {cause}")


def transfer(*, to_host, non_blocking):
    """Note a copy between host and device. A graph would replay one from memory that is gone."""
    if to_host or not non_blocking or is_capturing():
        wait("copy to the host" if to_host else "copy to the device")


def launch(kernel):
    kernel()
    record(kernel)


def record(kernel):
    if _graph is not None:
        _graph.kernels.append(kernel)


def check_dtype(dtype):
    if _is_mps and dtype == torch.float64:
        raise TypeError("The MPS framework doesn't support float64")


def check_operator(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name in _INDEXING:
        masks = [one for one in args[1] if one is not None and one.dtype == torch.bool]
        # torch turns x[mask] = number into masked_fill_.
        is_fill = name != "index" and args[2].is_cpu and args[2].numel() == 1
        waits = not is_fill and any(not mask.is_cpu for mask in masks)
    else:
        waits = name in _RETURN_TO_HOST or torch.Tag.dynamic_output_shape in op.tags
    if waits:
        wait(name)
    check_dtype(kwargs.get("dtype"))
    if _is_mps and not _runs_on_mps(op.name().removeprefix("aten::")):
        raise NotImplementedError(f"{op} is not currently implemented for the MPS device")


def _caller():
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module not in _INTERNAL and not module.startswith("torch."):
            return f"{module}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"


@functools.cache
def _native_functions():
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def _runs_on_mps(name):
    entry = _native_functions()[name]
    backends = {key for keys in entry.get("dispatch", ()) for key in keys.split(", ")}
    if "MPS" in backends or any(key.startswith("Composite") for key in backends):
        return True
    return "structured_delegate" in entry and _runs_on_mps(entry["structured_delegate"])
