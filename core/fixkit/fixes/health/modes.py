"""Finds the settings of a model that silently undo dropout, checkpointing or gradients."""

from collections.abc import Iterable, Iterator

from torch import nn

from fixkit.common.hooks import TransientHook
from fixkit.fixes.health.wording import listed, warning
from fixkit.report.finding import Finding

_RATES = ("dropout", "attention_dropout", "hidden_dropout", "activation_dropout")


def in_eval_mode(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost modules that are in eval mode."""
    if not model.training:
        yield name, model
        return
    for child_name, child in model.named_children():
        yield from in_eval_mode(child, f"{name}.{child_name}" if name else child_name)


def eval_mode_warning(
    parts: Iterable[tuple[str, nn.Module]], trained: Iterable[str]
) -> list[Finding]:
    """Warn of those of ``parts`` that hold ``trained`` parameters, as a teacher does not."""
    trained = list(trained)
    names, lost = [], {}
    for name, part in parts:
        if not any(each.startswith(f"{name}." if name else "") for each in trained):
            continue
        resting = [module for module in part.modules() if not module.training]
        effects = ["dropout"] * any(map(_drops, resting))
        effects += ["activation checkpointing"] * any(map(_is_checkpointed, resting))
        # A lone layer in eval mode, such as a batch norm, was put there on purpose.
        if effects or hasattr(part, "config"):
            names.append(name or "The model")
            lost.update(dict.fromkeys(effects))
    if not names:
        return []
    seen = f"{listed(names)} {'is' if len(names) == 1 else 'are'} trained in eval mode"
    seen += f", which turns off {' and '.join(lost)}." if lost else "."
    done = "from_pretrained leaves a model so, and some trainers keep that. Call model.train()."
    return [warning(seen, done, "eval mode")]


def behind_reentrant(model: nn.Module) -> list[str]:
    """Name the trainable parameters of reentrant checkpoints, if the embeddings are frozen.

    Such a checkpoint passes gradients on only if one of its inputs requires one.
    """
    embedding = next((m for m in model.modules() if isinstance(m, nn.Embedding)), model)
    if any(parameter.requires_grad for parameter in embedding.parameters(recurse=False)):
        return []
    if _marks_its_inputs(model):
        return []
    inside = {id(p) for block in _reentrant_blocks(model) for p in block.parameters()}
    return [name for name, p in model.named_parameters() if p.requires_grad and id(p) in inside]


def _marks_its_inputs(model: nn.Module) -> bool:
    """Whether a hook may make the output of frozen embeddings require a gradient."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    hooks = (hook for module in embeddings for hook in module._forward_hooks.values())
    return not all(isinstance(hook, TransientHook) for hook in hooks)


def _reentrant_blocks(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if getattr(vars(module).get("checkpoint_impl"), "name", "") == "REENTRANT":
            yield module
        elif module.training and _is_checkpointed(module):
            options = getattr(vars(module).get("_gradient_checkpointing_func"), "keywords", {})
            inner = (m for m in module.modules() if m is not module)
            if options.get("use_reentrant") is False or any(map(_is_checkpointed, inner)):
                continue
            # The flag is on each block, or in older models on the owner of the list of blocks.
            lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
            yield from lists if lists else (module,)


def _is_checkpointed(module: nn.Module) -> bool:
    return vars(module).get("gradient_checkpointing") is True


def _drops(module: nn.Module) -> bool:
    names = ("p",) if isinstance(module, nn.modules.dropout._DropoutNd) else _RATES
    return any(isinstance(rate := vars(module).get(name), float) and rate > 0 for name in names)
