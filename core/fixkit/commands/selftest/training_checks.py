"""Checks each fix in training steps of a small model, against a run that needs no fix."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fixkit.commands.selftest import models
from fixkit.commands.selftest.models import Batch, Sample, TinyLM, moved, padded, samples, step
from fixkit.commands.selftest.results import (
    Check,
    Result,
    Skipped,
    Tensors,
    compare,
    plain_torch,
    why_not_fixed,
)
from fixkit.errors import FixkitError
from fixkit.fixes.collate.collator import Collator
from fixkit.fixes.init.load import load_weights
from fixkit.fixes.tokenizer.normalize import normalize_tokenizer
from fixkit.report.report import Report
from fixkit.session import Session, apply
from fixkit.steps import Steps

_QUIET = {"report": False}


def training_checks(device: torch.device) -> Iterator[Check]:
    """Yield the checks of the fixes, but for the loss on a wide head."""
    checks: list[tuple[str, str, Callable[[torch.device], Result]]] = [
        ("precision", "fp16 with a scaler", functools.partial(_scaler, frozen=False)),
        ("precision", "fp16 with a scaler, partly frozen", functools.partial(_scaler, frozen=True)),
        ("init", "load into a meta model", _load_tiny),
        ("init", "load into a meta Llama", _load_llama),
        ("tokenizer", "no pad token, added tokens", _tokenizer),
        ("collate", "Collator", _collator),
        ("collate", "samples that do not stack", _guard),
        ("collate", "Collator(pack=True)", _packing_collator),
        ("collate", "collate.pack", _packing_in_training),
        ("health", "a healthy run has no warning", _healthy_run),
        ("health", "NaN weights stop the run", functools.partial(_broken_run, value=math.nan)),
        ("health", "zero weights stop the run", functools.partial(_broken_run, value=0.0)),
        ("loss", "token-weighted accumulation", _token_weighting),
        ("loss", "Llama's own loss", _own_loss),
    ]
    for fix, name, check in checks:
        yield Check(fix, name, functools.partial(check, device))


def _own_loss(device: torch.device) -> Result:
    model, batch = moved(models.llama(), device), padded(samples())
    expected = step(model, batch)
    report = apply(model, {"loss": {"chunk_tokens": 32}, **_QUIET})
    return _if_fixed(compare(step(model, batch), expected), report, "loss")


def _token_weighting(device: torch.device) -> Result:
    model, data = moved(TinyLM(), device), samples()
    expected = _train(copy.deepcopy(model), [padded(data)])
    microbatches = [padded(data[start : start + 2]) for start in range(0, len(data), 2)]
    return compare(_train(model, microbatches, Session(_QUIET)), expected)


def _scaler(device: torch.device, *, frozen: bool) -> Result:
    """The reference has the same values, and its trainable parameters are fp32 from the start."""
    reference = moved(TinyLM(), device)
    reference.embed.requires_grad_(not frozen)
    for parameter in reference.parameters():
        parameter.data = parameter.data.half().to(
            torch.float32 if parameter.requires_grad else torch.float16
        )
    model, batches = copy.deepcopy(reference).half(), [padded(samples())]
    with plain_torch():
        expected = _train(reference, batches, fp16=True)
    actual = _train(model, batches, Session(_QUIET), fp16=True)
    buffer = compare({"buffer": model.positions.waves}, {"buffer": reference.positions.waves})
    # On a GPU, sums in another order can flip a rounding to fp16.
    return buffer if buffer.failed else compare(actual, expected, 4 * torch.finfo(torch.half).eps)


def _load_tiny(device: torch.device) -> Result:
    with torch.device("meta"):
        model = TinyLM()
    return _load(model, TinyLM(), device)


def _load_llama(device: torch.device) -> Result:
    return _load(models.meta_llama(), models.llama(), device)


def _load(model: nn.Module, reference: nn.Module, device: torch.device) -> Result:
    """The file has neither the buffers nor the second name of the tied weight."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        save_file({name: p.detach() for name, p in reference.named_parameters()}, file)
        load_weights(model, file, device=device)
    batch = padded(samples())
    return compare(step(model, batch), step(moved(reference, device), batch))


def _tokenizer(device: torch.device) -> Result:
    """The reference is resized by transformers, with the mean as each new embedding."""
    model, tokenizer = moved(models.llama(), device), models.tokenizer_without_pad()
    tokenizer.add_tokens(["<tool>", "<result>"])
    texts = ["w5 <tool> w9 w7 <result> w3", "w8 <result> w2"]
    reference = copy.deepcopy(model)
    reference.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    weight = reference.get_input_embeddings().weight.data
    weight[models.VOCABULARY :] = weight[: models.VOCABULARY].mean(0)
    alone = [{**sample, "labels": sample["input_ids"]} for sample in map(tokenizer, texts)]
    expected = models.step_one_at_a_time(reference, alone)

    normalize_tokenizer(tokenizer, model)
    batch = dict(tokenizer(texts, padding=True, padding_side="right", return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return compare(step(model, batch), expected)


def _collator(device: torch.device) -> Result:
    model = moved(TinyLM(), device)
    expected = models.step_one_at_a_time(model, samples())
    return compare(step(model, Collator()(samples())), expected)


def _guard(device: torch.device) -> Result:
    def stack(batch: Sequence[Sample]) -> Batch:
        return {key: torch.stack([torch.as_tensor(s[key]) for s in batch]) for key in batch[0]}

    model, data = moved(TinyLM(), device), samples()
    expected = models.step_one_at_a_time(model, data)
    dataset: Any = data
    loader = DataLoader(dataset, len(data), collate_fn=stack)
    session = Session({"collate": {"fill": models.FILL}, **_QUIET})
    session.wrap_loader(session.describe(model, training=True), loader, training=True)
    return compare(step(model, next(iter(loader))), expected)


def _packing_collator(device: torch.device) -> Result:
    model = moved(models.llama(), device)
    expected = models.step_one_at_a_time(model, samples())
    batch = Collator(model=model, pack=True)(samples())
    result = compare(step(model, batch), expected)
    if not result.failed and len(batch["input_ids"]) == len(samples()):
        raise Skipped("The batch was not packed.")
    return result


def _packing_in_training(device: torch.device) -> Result:
    model, batches = moved(models.llama(), device), [padded(samples())]
    expected = _train(copy.deepcopy(model), batches, updates=1)
    session = Session({"collate": {"pack": True}, **_QUIET})
    result = compare(_train(model, batches, session, updates=1), expected)
    return _if_fixed(result, session.report, "collate")


def _healthy_run(device: torch.device) -> Result:
    model, batches, session = moved(TinyLM(), device), [padded(samples())], Session(_QUIET)
    expected = _train(copy.deepcopy(model), batches)
    result = compare(_train(model, batches, session), expected)
    health = [finding for finding in session.report.findings if finding.fix == "health"]
    if [(finding.status, finding.topic) for finding in health] != [("not_needed", "learning")]:
        said = " ".join(finding.message for finding in health) or "nothing."
        return Result("WRONG", f"The model learns, and the health check says: {said}")
    return result


def _broken_run(device: torch.device, *, value: float) -> Result:
    model, session = moved(TinyLM(), device), Session(_QUIET)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    with contextlib.suppress(FixkitError):
        _train(model, [padded(samples())], session)
    if any((f.fix, f.status) == ("health", "stopped") for f in session.report.findings):
        return Result("ok")
    return Result("WRONG", "The health check did not stop a run that cannot train.")


def _if_fixed(result: Result, report: Report, fix: str) -> Result:
    if not result.failed and (reason := why_not_fixed(report, fix)):
        raise Skipped(reason)
    return result


def _train(
    model: nn.Module,
    microbatches: Sequence[Batch],
    session: Session | None = None,
    *,
    updates: int = 3,
    fp16: bool = False,
) -> Tensors:
    """Train as a trainer does, and return how far each weight has moved.

    Every update averages the microbatches' losses. With a session, this loop is its adapter.
    """
    device_type = next(model.parameters()).device.type
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    start = {name: p.detach().to(torch.float32, copy=True) for name, p in trained.items()}
    # Adam would hide a gradient of the wrong size.
    optimizer = torch.optim.SGD(trained.values(), lr=0.5)
    scaler = torch.amp.GradScaler(device_type, init_scale=1024.0) if fp16 else None
    steps = Steps([], Session(_QUIET).report)
    if session is not None:
        autocast = torch.float16 if fp16 else None
        run = session.describe(
            model, training=True, optimizers=[optimizer], scaler=fp16, autocast=autocast
        )
        session.fix(run)
        steps = session.watch_steps(run)

    share = 1 / len(microbatches)
    with contextlib.closing(steps):
        for _ in range(updates):
            for batch in microbatches:
                with (
                    torch.autocast(device_type, torch.float16) if fp16 else contextlib.nullcontext()
                ):
                    loss: Tensor = models.loss_of(model, batch)
                loss = steps.before_backward(loss, share=share, last=batch is microbatches[-1])
                torch.autograd.backward(scaler.scale(loss * share) if scaler else loss * share)
                steps.after_backward()
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            steps.after_update()
            optimizer.zero_grad()
    return {f"update of {name}": p.detach() - start[name] for name, p in trained.items()}
