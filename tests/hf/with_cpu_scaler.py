"""Runs a script with the shim that gives a Trainer on a CPU the gradient scaler of a GPU."""

import runpy
import sys
from pathlib import Path

from transformers import Trainer

from tests.hf.tiny import add_cpu_scaler

construct = Trainer.__init__


def construct_with_scaler(self, *args, **kwargs):
    construct(self, *args, **kwargs)
    add_cpu_scaler(self.accelerator)


Trainer.__init__ = construct_with_scaler
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
