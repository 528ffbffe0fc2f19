"""Checks that a model about to train has values, and that its optimizer will update them."""

from collections.abc import Sequence

import torch
from torch import nn

from fixkit.common.modules import is_offloaded
from fixkit.errors import FixkitError
from fixkit.fixes.init import ledger
from fixkit.fixes.init.repair import BUFFER_REMEDY
from fixkit.fixes.init.slots import by_tensor, memory_of, slots_of
from fixkit.fixes.init.wording import listed, tensors
from fixkit.report.finding import Finding


def check_values(model: nn.Module, fsdp: bool, rank: int, resuming: bool) -> list[Finding]:
    """Raise ``FixkitError`` if tensors are on the meta device and nothing will fill them."""
    slots = slots_of(model)
    findings = []
    if unwritten := [slot.name for slot in slots if ledger.is_unwritten(slot) and not resuming]:
        seen = f"No load_state_dict reached {listed(unwritten)} after to_empty()."
        done = "They hold junk unless the script set them in another way."
        findings.append(Finding("init", "warning", seen, done, "init.repair"))

    hooked = {part for m in model.modules() if is_offloaded(m) for part in m.modules()}
    on_meta = [s for s in slots if s.tensor.is_meta and s.module not in hooked]
    if bare := [slot.name for slot in on_meta if slot.kind == "attribute"]:
        seen = f"Attributes are on the meta device and have no values: {listed(bare)}."
        findings.append(Finding("init", "warning", seen, BUFFER_REMEDY, "init.repair"))
    groups = by_tensor(slot for slot in on_meta if slot.kind != "attribute")
    if not groups:
        return findings

    names = listed(group[0].name for group in groups)
    seen = f"The model has {tensors(len(groups))} on the meta device, with no values: {names}."
    if fsdp and rank != 0:
        return [*findings, Finding("init", "not_needed", seen, "FSDP sends them from rank 0.")]
    if fsdp and resuming:
        done = "Left them for the checkpoint, which will not hold non-persistent buffers."
        return [*findings, Finding("init", "warning", seen, done, "init.weights")]
    if not any(group[0].saved for group in groups):
        raise FixkitError(f"{seen} No checkpoint holds such a buffer. {BUFFER_REMEDY}")
    raise FixkitError(
        f"{seen} A plain load_state_dict reports success there and loads nothing. Name the "
        "checkpoint in init.weights, or call fixkit.load_weights(model, source) first."
    )


def check_optimizers(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> list[Finding]:
    """Rebind what a restored tie replaced; raise if the optimizers hold discarded parameters."""
    own = {id(parameter): parameter for parameter in model.parameters()}
    lists = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    held = {id(parameter) for parameters in lists for parameter in parameters}
    strays = [(ps, index) for ps in lists for index, p in enumerate(ps) if id(p) not in own]
    if not strays:
        return []

    free = {memory_of(p): p for p in own.values() if id(p) not in held}
    heirs = [
        (ps, i, heir) for ps, i in strays if (heir := free.pop(memory_of(ps[i]), None)) is not None
    ]
    cut_off = not heirs and not held & own.keys()
    kinds = {(parameter.shape, parameter.dtype) for parameter in own.values()}
    # Tensors of another dtype may be master copies that the script keeps in step by itself.
    lookalikes = all((ps[i].shape, ps[i].dtype) in kinds for ps, i in strays)
    if any(ps[i].is_meta for ps, i in strays) or (cut_off and lookalikes):
        raise FixkitError(
            "The optimizer holds parameters that are no longer the model's, so it would not train "
            "them. to_empty() and load_state_dict(assign=True) replace parameters. Build the "
            "optimizer after them, or load with fixkit.load_weights."
        )
    if cut_off:
        seen = "The optimizer holds none of the model's parameters."
        done = "Unless it holds master copies, build it again after loading the weights."
        return [Finding("init", "warning", seen, done, "init.check_optimizer")]
    for parameters, index, heir in heirs:
        for optimizer in optimizers:
            if parameters[index] in optimizer.state:
                optimizer.state[heir] = optimizer.state.pop(parameters[index])
        parameters[index] = heir
    if not heirs:
        return []
    seen = f"The optimizer held {tensors(len(heirs))} that the model had replaced."
    return [Finding("init", "fixed", seen, "Gave it the model's own.", "init.check_optimizer")]
