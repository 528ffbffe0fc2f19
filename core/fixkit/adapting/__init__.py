"""Helpers for adapters: inspect a run's objects, and wrap the methods of one object."""

from fixkit._moved import add_old_modules
from fixkit.adapting.apart.runner import Apart, can_run_apart
from fixkit.adapting.lookup import rereading_if_cast, tokenizer_of
from fixkit.adapting.manual_loop import Parts, Passes, postpone
from fixkit.adapting.patching import Method, Overrides, Wrapped, is_spawning
from fixkit.common.collators import SplitBatch, without_guard
from fixkit.common.ddp import skips_sync, uses_join
from fixkit.common.hooks import TransientHook
from fixkit.common.loss_graph import mark_token_mean, may_be_offloaded, without_loss_scale
from fixkit.common.modules import is_trainable, on_meta, unwrap_model
from fixkit.common.nested import Unchanged, leaves
from fixkit.common.optimizers import holds, optimizer_params, unwrap_optimizer
from fixkit.common.tracebacks import calls_of, objects_in
from fixkit.faults import no_safety_net, safety_net

__all__ = [
    "Apart",
    "Method",
    "Overrides",
    "Parts",
    "Passes",
    "SplitBatch",
    "TransientHook",
    "Unchanged",
    "Wrapped",
    "calls_of",
    "can_run_apart",
    "holds",
    "is_spawning",
    "is_trainable",
    "leaves",
    "mark_token_mean",
    "may_be_offloaded",
    "no_safety_net",
    "objects_in",
    "on_meta",
    "optimizer_params",
    "postpone",
    "rereading_if_cast",
    "safety_net",
    "skips_sync",
    "tokenizer_of",
    "unwrap_model",
    "unwrap_optimizer",
    "uses_join",
    "without_guard",
    "without_loss_scale",
]

add_old_modules(__name__)
