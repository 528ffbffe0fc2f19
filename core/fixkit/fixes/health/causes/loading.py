"""Saved weights, or an optimizer's saved state, that do not fit what they are loaded into."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from fixkit.common.optimizers import optimizer_params
from fixkit.common.text import plural
from fixkit.common.tracebacks import calls_of, objects_in, values_in
from fixkit.fixes.health.findings import warning
from fixkit.report.finding import Finding

Shape = tuple[int, ...]
_WEIGHTS_ALONE = "To change that, load only the weights, and start with a new optimizer."


def size_mismatch(error: BaseException) -> Finding | None:
    """Say which setting differs between the saved model and this one."""
    if "mismatch" not in str(error) or not (found := list(_mismatches(error))):
        return None
    name, saved, own = found[0]
    seen = f"{name} has shape {saved} in the checkpoint, and {own} in the model"
    others = f" {plural(len(found) - 1, 'other tensor')} differ too." if len(found) > 2 else ""
    cause, done = _setting(found, list(values_in(error, nn.Module)))
    return warning("size mismatch", f"{seen}: {cause}.{others}", done)


def key_prefix(error: BaseException) -> Finding | None:
    """Explain a strict load whose keys are the model's, but for a wrapper's prefix."""
    call = next(calls_of(error, "load_state_dict"), {})
    missing, unexpected = call.get("missing_keys"), call.get("unexpected_keys")
    if not (missing and unexpected and isinstance(call.get("state_dict"), Mapping)):
        return None
    for key in unexpected:
        if isinstance(inner := call["state_dict"].get(key), Mapping) and missing[0] in inner:
            seen = f"The checkpoint holds the weights under the key {key!r}."
            return warning("keys", seen, f"Load checkpoint[{key!r}].")
    for long, short, verb in ((unexpected, missing, "Remove"), (missing, unexpected, "Add")):
        for prefix in (key.removesuffix(short[0]) for key in long if key.endswith(f".{short[0]}")):
            if {prefix + key for key in short} <= {*long}:
                seen = f"The checkpoint's keys and the model's differ by the prefix {prefix!r}."
                done = f"{verb} it in the checkpoint's keys. strict=False would load none of them."
                return warning("keys", seen, done)
    return None


def optimizer_groups(error: BaseException) -> Finding | None:
    """Explain saved optimizer state for other parameters than the optimizer has."""
    for call in calls_of(error, "load_state_dict"):
        optimizer, state = call.get("self"), call.get("state_dict")
        if not (isinstance(optimizer, Optimizer) and isinstance(state, Mapping)):
            continue
        saved = [len(group["params"]) for group in state.get("param_groups", ())]
        own = [len(group["params"]) for group in optimizer.param_groups]
        if not saved or saved == own:
            continue
        seen = f"The saved optimizer had groups of {saved} parameters, and this one has {own}"
        if sum(saved) == sum(own):
            cause, same = "they are grouped in another way", "optimizer and weight decay groups"
        else:
            cause = f"this run trains {'more' if sum(own) > sum(saved) else 'fewer'} tensors"
            same = "frozen layers and adapter settings"
        done = f"Resume with the same {same} as the saved run. {_WEIGHTS_ALONE}"
        return warning("optimizer state", f"{seen}: {cause}.", done)
    return None


def optimizer_state(error: BaseException, model: nn.Module) -> Finding | None:
    """Explain a step that fails since a parameter has changed after its state was made."""
    known = {id(parameter): name for name, parameter in model.named_parameters()}
    for optimizer in objects_in(error, Optimizer):
        if not type(optimizer).__module__.startswith("torch.optim."):  # Others pack their state.
            continue
        for parameter in optimizer_params([optimizer]):
            state = optimizer.state.get(parameter, {})
            moment = state.get("exp_avg", state.get("momentum_buffer"))
            for fact in ("shape", "device", "dtype") if isinstance(moment, Tensor) else ():
                old, new = getattr(moment, fact), getattr(parameter, fact)
                if old == new or "out of memory" in str(error):
                    continue
                old, new = (tuple(old), tuple(new)) if fact == "shape" else (old, new)
                name = known.get(id(parameter), "a parameter")
                seen = f"The optimizer's state for {name} has {fact} {old}, and that now has {new}."
                done = "Move and cast the model before the optimizer's state is made or loaded."
                if fact == "shape":
                    done = f"Resume with the model as it was saved. {_WEIGHTS_ALONE}"
                return warning("optimizer state", seen, done)
    return None


def _mismatches(error: BaseException) -> Iterator[tuple[str, Shape, Shape]]:
    """Yield the name, the saved shape and the model's shape of each tensor that differs."""
    for call in calls_of(error):  # transformers 5 compares the shapes itself.
        if keys := getattr(call.get("loading_info"), "mismatched_keys", None):
            yield from sorted((name, tuple(saved), tuple(own)) for name, saved, own in keys)
            return
    for call in calls_of(error, "load_state_dict", "_load_pretrained_model"):
        module, state = call.get("self", call.get("model")), call.get("state_dict")
        if not (isinstance(module, nn.Module) and isinstance(state, Mapping)):
            continue
        # transformers 4 loads one layer at a time, so the full name is that in the largest model.
        models = values_in(error, nn.Module)
        paths = (n for model in models for n, m in model.named_modules() if m is module)
        prefix = max(paths, key=len) if module._parameters else ""
        tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
        for name, tensor in tensors:
            if isinstance(saved := state.get(name), Tensor) and saved.shape != tensor.shape:
                yield f"{prefix}.{name}".lstrip("."), tuple(saved.shape), tuple(tensor.shape)
        return


def _setting(found: list[tuple[str, Shape, Shape]], models: list[nn.Module]) -> tuple[str, str]:
    """Return the cause of these mismatches, and the remedy."""
    first, saved, own = found[0]
    if "prompt_encoder." in first and saved[0] == own[0] and saved[1] > own[1]:
        return (
            "PEFT saves the prefix encoder's output, and not its layers",
            "It loads only for inference, with PeftModel.from_pretrained on its own base model.",
        )
    if len(saved) == 1 < len(own):
        return (
            "it was saved empty or flat, as one rank holds it under ZeRO-3 or FSDP",
            "Gather the full state dict when you save, or convert the sharded checkpoint.",
        )
    if len(own) == 2 and (saved[1:] == (1,)) != (own[1] == 1):
        packed, full = sorted((saved, own), key=math.prod)
        if 2 * math.prod(packed) == math.prod(full):
            cause = "one of the two is packed to 4 bits"
            return cause, "Load the model with the quantization_config that it was saved with."
    # Each tensor must differ in the same one size, or no single setting explains them.
    pairs = {pair for _, a, b in found for pair in zip(a, b, strict=False) if pair[0] != pair[1]}
    if len(pairs) == 1:
        (was, now), only_rows = pairs.pop(), all(a[1:] == b[1:] for _, a, b in found)
        if all("lora_" in name for name, _, _ in found) and was == min(saved) and now == min(own):
            return f"the adapter was saved with rank {was}", f"Build it with r={was}."
        configs = [vars(m).get("config") for model in models for m in model.modules()]
        if only_rows and any(getattr(c, "vocab_size", None) == now for c in configs):
            done = f"Call model.resize_token_embeddings({was}), or set vocab_size, before the load."
            return f"it was saved with a vocabulary of {was:,} tokens", done
        if only_rows and any(getattr(c, "num_labels", None) == now for c in configs):
            done = f"Load with num_labels={was}, or for a new head, ignore_mismatched_sizes=True."
            return f"it was saved with {was} labels", done
    done = "Build the model from the config, or the base model, that the checkpoint was made with."
    return "it was saved from a model of other sizes", done
