"""Turns fixkit on. ``fixkit run`` puts this folder on PYTHONPATH, so any Python may run this."""

import importlib
import os
import sys


def _remove_from_sys_path() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]


def _import_hidden_sitecustomize() -> None:
    """Import the ``sitecustomize`` that this one hides. It takes this one's name."""
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


def _enable_fixkit() -> None:
    try:
        from fixkit.commands.run.import_hooks import watch_imports

        watch_imports()
    except Exception as error:
        sys.stderr.write(
            f"fixkit: off in {sys.executable} ({error}). If this Python trains the model, "
            "install fixkit in it from your clone.\n"
        )


if __name__ == "sitecustomize":
    _remove_from_sys_path()
    try:
        _import_hidden_sitecustomize()
    finally:
        _enable_fixkit()
