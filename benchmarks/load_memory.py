"""Peak resident memory of filling a meta model from safetensors. Linux only.

Each case runs in a new process. The figure is the kernel's high-water mark (VmHWM, which counts
the pages of mapped files) after loading and reading every weight, less the resident size before.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from measure import MIB, peak_above_rest
from safetensors.torch import load_file, save_file
from torch import nn

from fixkit import load_weights

WIDTH = 4096
METHODS = {
    "load_weights": load_weights,
    "to_empty + load_state_dict": lambda model, path: model.to_empty(device="cpu").load_state_dict(
        load_file(path)
    ),
}


def build(layers):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, device="meta") for _ in range(layers)))


def measure(method, path, layers):
    model = build(layers)

    def load_and_read():
        METHODS[method](model, path)
        assert all(parameter.detach().min() == 1 for parameter in model.parameters())

    return peak_above_rest(load_and_read)


def compare(methods, layers):
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        for dtype in (torch.float32, torch.bfloat16):
            keys = build(layers).state_dict()
            save_file({key: torch.ones(WIDTH, WIDTH, dtype=dtype) for key in keys}, path)
            for method in methods:
                command = [sys.executable, __file__, f"--layers={layers}", "--case", method, path]
                peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
                tensor = WIDTH * WIDTH * 4
                sizes = {"model": tensor * layers, "tensor": tensor, "peak": peak}
                yield {"method": method, "file": str(dtype), **sizes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="fp32 layers of 64 MiB each")
    parser.add_argument("--only", choices=METHODS)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        print(measure(*options.case, options.layers))
        return
    results = list(compare([options.only] if options.only else METHODS, options.layers))
    if options.json:
        print(json.dumps(results))
        return
    print(f"torch {torch.__version__}, fp32 model of {results[0]['model'] // MIB} MiB")
    for result in results:
        print(f"{result['method']:28} {result['file']:16} {result['peak'] / MIB:6.0f} MiB")


if __name__ == "__main__":
    main()
