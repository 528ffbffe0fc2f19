"""Peak resident memory of each of two gloo ranks while a meta model gets its weights under FSDP2.

Each method runs in a new launch. The figure is the kernel's high-water mark (VmHWM, which counts
the pages of mapped files) after loading and reading every shard, less the resident size before.
Linux only.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from load_memory import WIDTH, build
from measure import MIB, peak_above_rest
from safetensors.torch import load_file, save_file
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fixkit


def init_weights(model, path):
    """The calls that an adapter makes around the framework's own to_empty()."""
    session = fixkit.Session({"init": {"weights": path}, "report": False})
    session.fix(session.describe(model, materializes=True), "init")
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().zero_()
    session.fix(session.describe(model), "init")


def full_state_dict(model, path, first_only=False):
    state = {} if first_only and distributed.get_rank() else load_file(path)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=first_only)
    set_model_state_dict(model.to_empty(device="cpu"), state, options=options)


METHODS = {
    "init.weights": init_weights,
    "full state dict on each rank": full_state_dict,
    "full state dict on rank 0": lambda model, path: full_state_dict(model, path, True),
}


def measure(method, path, layers):
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    model = build(layers)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)

    def load_and_read():
        METHODS[method](model, path)
        assert all(p.detach().to_local().min() == 1 for p in model.parameters())

    peaks = [None, None]
    distributed.all_gather_object(peaks, peak_above_rest(load_and_read))
    if distributed.get_rank() == 0:
        print(json.dumps(peaks))
    distributed.destroy_process_group()


def launch(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    done = subprocess.run([*command, __file__, *arguments], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="fp32 layers of 64 MiB each")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        measure(*options.case, options.layers)
        return
    share = options.layers * WIDTH * WIDTH * 4 / 2
    print(f"torch {torch.__version__}, fp32 model of {2 * share / MIB:.0f} MiB, on ranks 0 and 1")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        for dtype in (torch.float32, torch.bfloat16):
            keys = build(options.layers).state_dict()
            save_file({key: torch.ones(WIDTH, WIDTH, dtype=dtype) for key in keys}, path)
            for method in METHODS:
                peaks = launch(f"--layers={options.layers}", "--case", method, path)
                sizes = " ".join(f"{peak / MIB:6.0f} MiB" for peak in peaks)
                print(f"{method:30} {dtype!s:15} {sizes} {max(peaks) / share:5.2f}x a share")


if __name__ == "__main__":
    main()
