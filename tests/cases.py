"""Runs many cases in one launch of two ranks. Each asserts for itself; its outcome is saved."""

import functools
import json
import os
import traceback

import pytest
from torch import distributed

from tests.processes import run, two_ranks


class Cases(dict):
    """The cases of a module, by name."""

    def __call__(self, *variants):
        """Register a function, once for each argument or tuple of arguments."""

        def register(function):
            for variant in variants or [()]:
                arguments = variant if isinstance(variant, tuple) else (variant,)
                name = " ".join(map(str, [function.__name__, *arguments]))
                self[name] = functools.partial(function, *arguments)
            return function

        return register

    def run(self):
        """On each rank, in the folder for the outcomes."""
        outcomes = {}
        for name, case in self.items():
            try:
                case()
                outcomes[name] = "passed"
            except (Exception, pytest.fail.Exception):
                outcomes[name] = traceback.format_exc()
            with open(f"{os.environ['RANK']}.json", "w") as file:
                json.dump(outcomes, file)
            distributed.barrier()
        distributed.destroy_process_group()


def launch(module, folder):
    """Run the named module on two ranks, and return a function that asserts that a case passed."""
    run(*two_ranks(), "-m", module, cwd=folder)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]

    def check(name):
        for outcomes in ranks:
            assert outcomes[name] == "passed", outcomes[name]

    return check
