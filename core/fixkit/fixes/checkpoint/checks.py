"""The checks before training, after a save and after a resume. They only look."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fixkit.common.checkpoint import DamagedError
from fixkit.common.conversion import FindConversions, pretrained_models
from fixkit.common.modules import has_shards, is_offloaded, is_peft_model
from fixkit.common.tensors import is_plain
from fixkit.common.text import listed
from fixkit.errors import FixkitError
from fixkit.fixes.checkpoint import contents, tied
from fixkit.fixes.checkpoint.base_model import may_be_resized, new_weights, vocabulary_sizes
from fixkit.fixes.checkpoint.weights import (
    Weight,
    adapter_model,
    is_from_peft,
    left_out_of_adapter,
    weights_of,
)
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]

_PROMPT_LAYERS = {"mlp_head", "lstm_head", "transform"}
_IGNORE = "If you save them yourself, name them in `checkpoint.ignore`."


def before_training(run: Run, writer: str, find: FindConversions) -> Iterator[Finding]:
    """Say whether the trainer's saves will succeed, and hold what is trained or new."""
    weights = weights_of(run.model, run.optimizers)
    if writer == "adapter":
        holder = adapter_model(run.model)
        yield from resized(run)
        absent = left_out_of_adapter(holder, weights, may_be_resized(holder))
        lost = _trained_or_new(run, weights, absent, find)
    else:
        if run.sharding in ("fsdp", "deepspeed") or has_shards(run.model):
            return  # Its state dict is a collective.
        try:
            state = _state_dict(run.model)
        except Exception as error:  # The user's override may raise anything.
            seen = f"Saving a checkpoint will fail: the model's state_dict() raises {error!r}."
            yield _warning(seen, "Resolve that before the first save.", "state_dict")
            return
        ties = tied.tied_names(state) if writer == "safetensors" else []
        if ties and run.config.checkpoint.copy_tied:
            yield run.policy.decide(tied.rescue(ties), tied.WOULD)
        try:
            lost = _lost(run, weights, contents.of_state_dict(state, weights), find)
        except FixkitError:  # Its keys fit in several ways.
            return
    subject = "The saved adapter" if writer == "adapter" else "A checkpoint"
    fine = _fine(f"{subject} will hold every trained tensor.", "")  # It replaces no warning.
    yield _left_out(f"{subject} will lack", lost, writer == "adapter") or fine


def after_save(run: Run, checkpoint: Checkpoint, find: FindConversions) -> list[Finding]:
    """Say whether a checkpoint has a key, of full size, for each tensor that is trained or new."""
    weights = weights_of(run.model, run.optimizers)
    if (held := _open(run, checkpoint, weights, find)) is None:
        return []
    lost = _lost(run, weights, held, find)
    origin = _name(checkpoint)
    fine = _fine(f"{origin} holds every trained tensor.", "contents")
    return [_left_out(f"{origin} lacks", lost, held.is_adapter) or fine]


def after_resume(run: Run, checkpoint: Checkpoint, find: FindConversions) -> list[Finding]:
    """Say whether the model now has the checkpoint's values, and whether it needed more."""
    weights = weights_of(run.model, run.optimizers)
    if (held := _open(run, checkpoint, weights, find)) is None:
        return []
    origin, found = _name(checkpoint), []
    if stale := [
        weight
        for weight, tensors in held.found.items()
        if not _is_ignored(run, weight)
        if all(contents.differs(weight.tensor, stored) for stored in tensors)
    ]:
        seen = f"{origin} was loaded, but these were not restored: {_names(stale)}."
        done = (
            "It has their values, which the trainer's load passed over, as when keys differ. Load "
            "it yourself, with from_pretrained or fixkit.load_weights, before you resume or save."
        )
        found.append(_warning(seen, done, "restored"))
    if lost := _lost(run, weights, held, find):
        seen = f"{origin} lacks {_names(lost)}, so loading it has not restored them."
        done = f"They keep the values that they had. {_IGNORE}"
        found.append(_warning(seen, done, "not in the checkpoint"))
    if held.is_adapter and (encoder := list(filter(_encodes_prompt, weights))):
        seen = f"{origin} has the prompt encoder's output, and lacks its layers: {_names(encoder)}."
        done = (
            "PEFT has loaded that output as the encoder's input, so this is not the saved model. "
            "It loads only for inference, with PeftModel.from_pretrained."
        )
        found.append(_warning(seen, done, "prompt encoder"))
    return found or [_fine(f"{origin} has restored the weights.", "restored")]


def resized(run: Run) -> Iterator[Finding]:
    """Say how to load an adapter whose base model's embeddings were resized."""
    holder = adapter_model(run.model)
    parts = pretrained_models(holder) if holder and run.config.checkpoint.warn_resized else {}
    for old, new in filter(None, map(vocabulary_sizes, parts.values())):
        if old != new:
            seen = (
                f"The embeddings were resized from {old:,} to {new:,} tokens, so the saved adapter "
                "will not load on its base model as that is stored, or will lack tokens there."
            )
            done = (
                f"Load it with `base.resize_token_embeddings({new}); "
                "model = PeftModel.from_pretrained(base, path)`."
            )
            yield Finding("checkpoint", "warning", seen, done, "checkpoint.warn_resized", "resized")


def unloaded(run: Run, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Find a ``PeftModel`` that is saved after its layers were taken out."""
    holder = adapter_model(run.model)
    if not is_peft_model(holder) or "prompt_encoder" in holder._modules:
        return
    if not any(map(is_from_peft, holder.get_base_model().modules())):
        seen = f"{_name(checkpoint)} has an empty adapter: its layers were merged or unloaded."
        yield _warning(seen, "Save the model that merge_and_unload returned.", "contents")


def _encodes_prompt(weight: Weight) -> bool:
    path = set(weight.names[0].split("."))
    return weight.trained and "prompt_encoder" in path and bool(path & _PROMPT_LAYERS)


def _state_dict(model: nn.Module) -> Mapping[str, Any]:
    """Return it without the call where that could change or gather anything."""
    modules = list(model.modules())
    if all(map(is_plain, model.parameters())) and not any(map(is_offloaded, modules)):
        return model.state_dict()
    return dict(model.named_parameters(remove_duplicate=False))


def _open(
    run: Run, checkpoint: Checkpoint, weights: Sequence[Weight], find: FindConversions
) -> contents.Contents | None:
    try:
        if isinstance(checkpoint, Mapping):
            return contents.of_state_dict(checkpoint, weights)
        return contents.of_folder(Path(checkpoint), run.model, weights, find)
    except DamagedError as error:
        run.report.add(_warning(str(error), "", "damaged"))
    except FixkitError:  # A format that fixkit does not read, or keys that fit in several ways.
        pass
    return None


def _lost(
    run: Run, weights: Sequence[Weight], held: contents.Contents, find: FindConversions
) -> list[Weight]:
    """Return the weights that are trained or new, and not in the checkpoint under any name."""
    computed = {  # A model may name some that it computes, and never saves.
        prefix + name
        for prefix, part in pretrained_models(run.model).items()
        for name in getattr(part, "_keys_to_ignore_on_save", None) or ()
    }
    absent = [w for w in held.expected if held.lacks(w) and computed.isdisjoint(w.names)]
    return [w for w in _trained_or_new(run, weights, absent, find) if not held.has_values_of(w)]


def _trained_or_new(
    run: Run, weights: Sequence[Weight], absent: Iterable[Weight], find: FindConversions
) -> list[Weight]:
    """Return those of the absent weights that cannot be had from the base model."""
    absent = [weight for weight in absent if not _is_ignored(run, weight)]
    has_frozen = not all(weight.trained for weight in absent)
    new = set(new_weights(run.model, weights, find)) if has_frozen else set()
    return [weight for weight in absent if weight.trained or weight in new]


def _is_ignored(run: Run, weight: Weight) -> bool:
    """A pattern may start at any part of the name, so that it need not know PEFT's prefix."""
    patterns = run.config.checkpoint.ignore
    return any(fnmatchcase(f".{name}", f"*.{p}") for name in weight.names for p in patterns)


def _left_out(subject: str, lost: Sequence[Weight], is_adapter: bool) -> Finding | None:
    if not lost:
        return None
    kinds = {
        "are trained": [weight for weight in lost if weight.trained],
        "are newly initialised, and not in the base model": [w for w in lost if not w.trained],
    }
    what = "; and ".join(f"tensors that {k}: {_names(some)}" for k, some in kinds.items() if some)
    if not is_adapter:
        remedy = "See what filters the state dict, such as Composer's should_save_peft_only."
    elif any(weight.in_base for weight in lost):
        remedy = "Name their modules in the adapter's modules_to_save, or merge it and save all."
    else:
        remedy = "Save with a state dict that has them whole, or pass none."
    done = f"A model that is loaded from it will differ from this one. {remedy} {_IGNORE}"
    return _warning(f"{subject} {what}.", done, "contents")


def _names(weights: Iterable[Weight]) -> str:
    return listed(weight.names[0].replace("base_model.model.", "") for weight in weights)


def _name(checkpoint: Checkpoint) -> str:
    return "The checkpoint" if isinstance(checkpoint, Mapping) else f"The checkpoint {checkpoint}"


def _warning(seen: str, done: str, topic: str) -> Finding:
    return Finding("checkpoint", "warning", seen, done, "checkpoint", topic)


def _fine(seen: str, topic: str) -> Finding:
    return Finding("checkpoint", "not_needed", seen, setting="checkpoint", topic=topic)
