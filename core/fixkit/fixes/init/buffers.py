"""Recomputes and checks non-persistent buffers, which no checkpoint holds."""

from collections.abc import Sequence

import torch
from torch import nn

from fixkit.common.text import listed
from fixkit.fixes.init import rules, state
from fixkit.fixes.init.replica import Replica
from fixkit.fixes.init.tensor_refs import by_tensor, model_device, replace_data, tensor_refs
from fixkit.report.finding import Finding
from fixkit.report.policy import Policy

REMEDY = (
    "Set it in its module's reset_parameters(), or keep each argument of that module's constructor "
    "as an attribute of the same name."
)


def restore_buffers(model: nn.Module, replica: Replica, policy: Policy) -> list[Finding]:
    """Compute the non-persistent buffers that are still on the meta device, where possible.

    It returns only warnings. ``unset_by_script`` reports the rest, after the script's turn.
    """
    refs = tensor_refs(model)
    device = model_device(model, refs)
    names = []
    for group in by_tensor(refs):
        wanted = group[0].tensor.is_meta and not any(ref.persistent for ref in group)
        if wanted and (values := replica.buffer_values(group[0])) is not None:
            if policy.allows("rescued"):
                replace_data(group, values.to(device))
                state.stamp(group[0], filled=True)
            else:
                names.append(group[0].name)
    return [policy.decide(finding, "compute them again") for finding in recomputed(names)]


def unset_by_script(model: nn.Module) -> list[Finding]:
    """Report the buffers that were on meta or emptied, and that the script did not set."""
    refs = [ref for ref in tensor_refs(model) if not ref.persistent]
    stamps = {ref: stamp for ref in refs if (stamp := state.untouched_stamp(ref)) is not None}
    watched = [ref.name for ref, s in stamps.items() if not (s.filled or state.is_emptied(ref))]
    unset = [
        ref.name
        for ref in refs
        if state.state_of(ref) is state.TensorState.EMPTY
        if ref in stamps or (ref.tensor.is_floating_point() and state.is_unwritten(ref))
    ]
    return [
        *recomputed([ref.name for ref, stamp in stamps.items() if stamp.filled]),
        *(Policy("observe").decide(found, "compute them again") for found in recomputed(watched)),
        *unknown(unset),
    ]


def check_buffers(model: nn.Module, replica: Replica) -> list[Finding]:
    """Report non-persistent buffers that differ from what the model's code computes."""
    names = [
        ref.name
        for ref in tensor_refs(model)
        if ref.kind == "non_persistent" and ref.is_plain and not ref.tensor.is_meta
        if (values := replica.buffer_values(ref)) is not None and not is_close(ref.tensor, values)
    ]
    return differ(names)


def differ(names: Sequence[str]) -> list[Finding]:
    """Return the finding for buffers that the script may have set, or left uninitialized."""
    seen = f"Buffers differ from what the model's code computes: {listed(names)}."
    if rules.is_patched():
        done = "Kept them, as the script's own. If it did not set them, the outputs are wrong."
    else:
        done = (
            "If to_empty() left them so, the outputs are wrong: load with fixkit.load_weights, or "
            "start the script with `fixkit run`."
        )
    topic = f"buffers differ: {listed(names)}"
    return [Finding("init", "warning", seen, done, "init.repair", topic)] if names else []


def recomputed(names: Sequence[str], setting: str = "init.repair") -> list[Finding]:
    """Return the finding for buffers that were computed again, if there are any."""
    seen = f"Buffers that no checkpoint holds lacked their values: {listed(names)}."
    topic = f"buffers recomputed: {listed(names)}"
    finding = Finding("init", "fixed", seen, "Restored them.", setting, topic, "rescued")
    return [finding] if names else []


def unknown(names: Sequence[str], setting: str = "init.repair") -> list[Finding]:
    """Return the finding for buffers that may be uninitialized and cannot be computed, if any."""
    seen = f"No checkpoint holds {listed(names)}, and it could not be computed again."
    done = f"After to_empty() it is uninitialized unless the script sets it. {REMEDY}"
    topic = f"buffers unknown: {listed(names)}"
    return [Finding("init", "warning", seen, done, setting, topic)] if names else []


def is_close(held: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether a buffer holds ``values``, which are on the CPU, to rounding."""
    if not held.is_floating_point():
        return torch.equal(held.cpu(), values)
    # Wide enough for a buffer that has been through bf16 or fp16 and back.
    return torch.allclose(held.cpu().float(), values.float(), rtol=1e-2, atol=1e-6, equal_nan=True)
