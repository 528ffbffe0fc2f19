"""Gives deferred logits to code that reads a tensor's memory or class. A fault ends the process."""

import copy
import ctypes
import io
import pickle
import tempfile
import warnings

import numpy
import torch
from torch import distributed, nn
from torch.testing import assert_close
from torch.utils import dlpack

from tests.core.loss.support import batch, pair

IDS, _ = batch()


class Subclass(torch.Tensor):
    pass


def from_address(z):
    z = z.contiguous()
    return torch.tensor(list((ctypes.c_double * z.numel()).from_address(z.data_ptr())))


class Kernel(torch.autograd.Function):
    """It takes the address, as a Triton launch does."""

    @staticmethod
    def forward(ctx, z):
        return from_address(z)


def as_data(z):
    other = nn.Parameter(torch.zeros(3, dtype=z.dtype))
    other.data = z
    return other.detach() * 1


def given_data(z, data):
    z = z.detach()
    z.data = data
    return z * 1


def saved(z):
    file = io.BytesIO()
    torch.save(z, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained_as_a_parameter(z):
    parameter = nn.Parameter(z.detach())
    with torch.enable_grad():
        parameter.square().sum().backward()
    torch.optim.SGD([parameter], 0.1).step()
    return parameter.detach(), parameter.grad, z.detach()


def collectives(z):
    z = z.detach().contiguous()
    gathered = [torch.zeros(z.shape, dtype=z.dtype)]
    distributed.all_gather(gathered, z)
    doubled = z * 2
    distributed.all_reduce(doubled)
    distributed.broadcast(doubled, 0)
    return gathered, doubled


def arithmetic(z):
    return (z * 2 + 1).tanh().sum(-1)


def scripted(z):
    function = torch.jit.script(arithmetic)
    for _ in range(3):  # The fuser starts after a few calls.
        function(torch.ones(z.shape, dtype=z.dtype))
    return function(z)


GIVE_THE_VALUE = {
    "__dlpack__": lambda z: torch.from_dlpack(z.detach()),
    "set_": lambda z: torch.empty(0, dtype=z.dtype).set_(z.detach()),
    "own set_": lambda z: z.detach().set_(torch.ones(2, 3, dtype=z.dtype)) * 2,
    "resize_": lambda z: z.detach().clone().resize_(2, 3) * 2,
    "data of another shape": lambda z: given_data(z, torch.ones(5)),
    "data from logits": lambda z: given_data(z, z * 2),
    "data_ptr": Kernel.apply,
    "untyped_storage": lambda z: torch.tensor(z.clone().untyped_storage().tolist()[7:64:8]),
    "numpy": lambda z: (z.detach().numpy(), numpy.array(z.detach().tolist())),
    "__array__": lambda z: numpy.asarray(z.detach()),
    "constructors": lambda z: (torch.as_tensor(z), torch.asarray(z.detach()), torch.tensor(z)),
    "Tensor": lambda z: torch.Tensor(z.float()),
    "Variable": lambda z: torch.autograd.Variable(z.detach()) * 1,
    "Parameter": trained_as_a_parameter,
    "Parameter, once computed": lambda z: (z.tolist(), nn.Parameter(z) * 1),
    "as_subclass": lambda z: (z.as_subclass(Subclass) * 1).as_subclass(torch.Tensor),
    "the remedy": lambda z: as_data(z.as_subclass(torch.Tensor)),
    "copies": lambda z: (pickle.loads(pickle.dumps(z)), copy.deepcopy(z.detach()), copy.copy(z)),
    "torch.save": saved,
    "default_collate": lambda z: torch.utils.data.default_collate([z, z]),
    "nested": lambda z: torch.nested.nested_tensor([z.detach(), z.detach()]).unbind(),
    "collectives": collectives,
    "vmap": lambda z: torch.func.vmap(lambda part: part.unsqueeze(0).logsumexp(-1))(z),
    "grad": lambda z: torch.func.grad(lambda x: x.logsumexp(-1).sum())(z),
    "jvp": lambda z: torch.func.jvp(arithmetic, (z,), (torch.ones_like(z),)),
    "TorchScript": scripted,
    "trace": lambda z: torch.jit.trace(arithmetic, z.detach(), check_trace=False)(z),
}
# torch offers no hook on these. Where the logits have no memory, the error must name fixkit.
MAY_RAISE = {
    "other.data = logits": as_data,
    "to_dlpack": lambda z: torch.from_dlpack(dlpack.to_dlpack(z.detach())),
}


def differences():
    unpatched, fixed, _ = pair()
    parts = {"all": lambda z: z, "shifted": lambda z: z[:, 1:] / 2, "a token": lambda z: z[0, -1]}
    for name, use in {**GIVE_THE_VALUE, **MAY_RAISE}.items():
        for label, part in parts.items():
            for mode in (torch.enable_grad, torch.no_grad):
                with mode():
                    try:
                        expected = use(part(unpatched(IDS)))
                    except RuntimeError:
                        assert (label, mode) != ("all", torch.no_grad), name
                        continue
                    try:
                        assert_close(use(part(fixed(IDS))), expected)
                    except Exception as error:
                        if (
                            name not in MAY_RAISE
                            or label == "a token"
                            or "fixkit" not in str(error)
                        ):
                            yield f"{name}, {label}, {mode.__name__}: {str(error)[:200]!r}"


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        store = distributed.FileStore(f"{folder}/store", 1)
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        for line in differences():
            print(line, flush=True)
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
