"""What it takes to run a user's model on a few tokens, and leave no trace."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fixkit.common.hooks import TransientHook
from fixkit.common.modules import has_shards
from fixkit.common.rng import preserve_rng_state
from fixkit.common.snapshot import restoring
from fixkit.fixes.collate.facts import Facts


def cannot_run(model: nn.Module) -> str:
    """Return why one process must not run the model on its own, if that is so."""
    parameters = list(model.parameters())
    if any(parameter.is_meta for parameter in parameters):
        return "is on the meta device"
    if any(map(nn.parameter.is_lazy, parameters)):
        return "has lazy parameters"
    return "is sharded" if has_shards(model) else ""


def ordinary_ids(model: nn.Module, facts: Facts, count: int) -> list[int]:
    """Return ids that the model embeds, and that are neither padding nor EOS."""
    tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    smallest = min((size for size in tables if size > 4), default=16)
    size = min(facts.vocabulary or smallest, 1000)
    ordinary = [i for i in range(size) if i != facts.pad_id and i not in facts.eos_ids]
    step = 1 if len(ordinary) % 7 == 0 else 7
    return [ordinary[(len(ordinary) // 3 + step * i) % len(ordinary)] for i in range(count)]


def rounding(model: nn.Module) -> float:
    """Return the relative error that the model's arithmetic may have, as it runs now."""
    parameters = list(model.parameters())
    dtypes = {p.dtype for p in parameters if p.is_floating_point()}
    for device in {p.device for p in parameters}:
        one = torch.ones(1, 1, device=device)
        dtypes.add((one @ one).dtype)  # Shows autocast.
        if device.type == "cuda":  # Matmuls may be rounded to TF32.
            dtypes.add(torch.float16)
    coarse = [torch.finfo(dtype).eps for dtype in dtypes]
    return min(max([1.25e-5, *coarse]), torch.finfo(torch.bfloat16).eps)


def main_output(output: Any) -> torch.Tensor:
    """Return the logits in a model's output, or else its first tensor with an axis."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    if isinstance(output, list | tuple):
        output = next(item for item in output if isinstance(item, torch.Tensor) and item.ndim)
    result: torch.Tensor = output.float().cpu()
    return result


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the size of the difference, as a share of the size of ``expected``."""
    finite = expected.abs() < 1e30  # Some heads rule tokens out with -inf.
    return float((found - expected)[finite].norm() / expected[finite].norm().clamp(min=1e-30))


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Evaluate without gradients, then put back the model's state and the random state."""
    with (
        preserve_rng_state(parameter.device for parameter in model.parameters()),
        torch.no_grad(),
        _unwatched(model),
        restoring(model, sharded=has_shards(model)),
    ):
        for module in model.modules():
            module.training = False
        try:
            yield
        finally:
            # Autocast would reuse the weights that it has just cast, which have no gradient.
            torch.clear_autocast_cache()


@contextlib.contextmanager
def _unwatched(model: nn.Module) -> Iterator[None]:
    """Lift fixkit's hooks, which would report on the trial, but for those that cast its inputs."""

    def watches(hook: object) -> bool:
        return isinstance(hook, TransientHook) and not hook.needed_to_run

    lifted = []
    for module in model.modules():
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(module).get(name)
            if isinstance(hooks, dict) and any(map(watches, hooks.values())):
                lifted.append((module, name, hooks))
                vars(module)[name] = OrderedDict((k, h) for k, h in hooks.items() if not watches(h))
    try:
        yield
    finally:
        for module, name, hooks in lifted:
            vars(module)[name] = hooks
