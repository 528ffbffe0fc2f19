"""Under ``fixkit run``, explains an error that ends the script or a notebook's cell."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import torch
from torch import nn

from fixkit.common.tracebacks import objects_in, values_in


def install() -> None:
    """Explain each uncaught error, and then have it printed as it would have been."""
    sys.excepthook = functools.partial(_excepthook, sys.excepthook)
    # IPython calls no excepthook. It has printed the error by this event, so the report explains.
    if (shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()) is not None:
        shell.events.register("post_run_cell", lambda cell: explain(cell and cell.error_in_exec))


def explain(error: BaseException | None) -> None:
    """Explain an error that no trainer has seen, with the objects of the calls that it left."""
    if not isinstance(error, Exception):
        return
    with contextlib.suppress(Exception):  # Such as a bad config. The user must see their own error.
        from fixkit.session import Session

        model = _model_of(error)
        session = Session.of(model) or Session.continuing()
        optimizers = list(values_in(error, torch.optim.Optimizer))
        session.explain(error, lambda: session.describe(model, optimizers=optimizers))


def _excepthook(print_error: Any, kind: type, error: BaseException, traceback: Any) -> None:
    explain(error)
    print_error(kind, error, traceback)


def _model_of(error: BaseException) -> nn.Module:
    """Return the model that failed, or else the script's largest, or else an empty module."""
    for modules in ([*objects_in(error, nn.Module)][::-1], values_in(error, nn.Module)):
        if models := [module for module in modules if list(module.parameters())]:
            return max(models, key=lambda model: len(list(model.parameters())))
    return nn.Module()
