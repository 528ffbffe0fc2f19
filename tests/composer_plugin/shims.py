"""CPU shims. Composer's own code runs; only its choice of a device is redirected."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from composer import Callback
from composer.devices import Device, DeviceGPU

CPU = torch.device("cpu")


class AnyPrecision(Device):
    """The CPU under another class, since ``DeviceCPU`` refuses every precision but fp32."""

    dist_backend, name, _device = "gloo", "cpu", CPU

    def module_to_device(self, module):
        return module.to(CPU)

    def tensor_to_device(self, tensor):
        return tensor.to(CPU)


class PosingAsGPU(AnyPrecision, DeviceGPU):
    """The CPU as a ``DeviceGPU``, which automatic microbatching insists on."""

    def __init__(self):
        pass


class CPUScaler(Callback):
    """Composer's gradient scaler turns itself off without CUDA."""

    def after_load(self, state, logger):
        state.scaler = torch.amp.GradScaler("cpu", init_scale=1024)


@contextlib.contextmanager
def cuda_is_the_cpu():
    """For FSDP, which Composer gives ``torch.cuda.current_device()`` and ``to_empty("cuda")``."""
    to_empty = torch.nn.Module.to_empty

    def on_cpu(module, *, device, recurse=True):
        device = CPU if str(device).startswith("cuda") else device
        return to_empty(module, device=device, recurse=recurse)

    with (
        mock.patch.object(torch.cuda, "current_device", return_value=CPU),
        mock.patch.object(torch.nn.Module, "to_empty", on_cpu),
        # FSDP1 would refuse to broadcast tensors that are on the CPU.
        mock.patch(
            "torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"
        ),
    ):
        yield


def make_gloo_average():
    """FSDP2 asks for the mean of the ranks' gradients. In torch 2.7, gloo gives it their sum."""
    reduce_scatter = dist.reduce_scatter_tensor

    def averaging(output, input, op=dist.ReduceOp.SUM, group=None, **options):
        if op == dist.ReduceOp.AVG:
            input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
        return reduce_scatter(output, input, op=op, group=group, **options)

    dist.reduce_scatter_tensor = averaging
