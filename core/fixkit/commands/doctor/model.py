"""Shows what the fixes would report for a model, and which tokens of a sample are trained."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fixkit.commands.doctor.data import show_data
from fixkit.commands.doctor.tokens import MARK, show_sample
from fixkit.commands.meta_model import build_model
from fixkit.commands.page import Page
from fixkit.common.text import dtype_name
from fixkit.config.schema import Config
from fixkit.errors import FixkitError
from fixkit.fixes.collate.collator import Collator
from fixkit.fixes.loss.deferred.install import deferring_heads
from fixkit.fixes.precision.torchao_adam import BF16_UPDATES, OPTIMIZER_STATE, requested_keys
from fixkit.fixes.tokenizer.normalize import WARNING_TOPICS
from fixkit.report.config import ReportConfig
from fixkit.report.finding import Finding
from fixkit.report.policy import Policy
from fixkit.report.report import Report
from fixkit.report.terminal import print_findings
from fixkit.run import Run
from fixkit.session import Session

_TURNS = (
    ("user", "What is 2 + 2?"),
    ("assistant", "It is 4."),
    ("user", "And doubled?"),
    ("assistant", "That makes 8."),
)


def show_model(page: Page, source: str, config: Config | None, data: Path | None = None) -> bool:
    """Print each fix's findings, and the data or an example. Return False if a run would stop."""
    session = Session(config or Config())
    session.report = Report(ReportConfig(enabled=False))  # It must not write report.path.
    model = build_model(session.plugins, source)
    dtype = dtype_name(next(model.parameters()).dtype)
    tokenizer = _load_tokenizer(session, source)
    run = session.describe(
        model, tokenizer=tokenizer, training=True, optimizer_class=torch.optim.AdamW
    )
    run.needs = ["tokenizer.grow_embeddings"]  # There is no data to show which tokens are used.
    for fix in ("tokenizer", "precision", "loss"):
        try:
            session.fix(run, fix)
        except FixkitError:
            pass  # It is in the report, as "stopped".
        except Exception as error:  # Of a tokenizer or a plugin. A run would end with it too.
            run.report.add(Finding(fix, "stopped", f"{type(error).__name__}: {error}"))
    for finding in _predicted_findings(run):
        off = Finding(finding.fix, "not_needed", "Turned off in the config.")
        run.report.add(finding if getattr(run.config, finding.fix).enabled else off)

    page.heading(f"Model {source}")
    count = sum(parameter.numel() for parameter in model.parameters())
    page.paragraph(f"{type(model).__name__}, {count:,} parameters, loaded in {dtype}.", label="  ")
    if config is None:
        page.paragraph("The config is broken, so the defaults are used.", label="  ")
    findings = [_as_with_real_weights(finding, session.config) for finding in run.report.findings]
    title = "What the fixes would do, with every weight trained by AdamW"
    print_findings(findings, title=title, stderr=False)
    stopped = {finding.fix for finding in findings if finding.status == "stopped"}
    tokenizer = None if "tokenizer" in stopped else tokenizer
    if data is not None:
        return show_data(page, data, tokenizer, model) and not stopped
    if tokenizer is not None:
        _show_example(page, tokenizer, model)
    return not stopped


def _load_tokenizer(session: Session, source: str) -> Any:
    try:
        return session.plugins.hook.fixkit_load_tokenizer(source=source)
    except FixkitError as error:
        session.report.add(Finding("tokenizer", "warning", str(error), "It was not checked."))
        return None


def _predicted_findings(run: Run) -> Iterator[Finding]:
    """Describe the fixes that act on weights, batches or steps, of which there are none here."""
    config = run.config
    if config.init.weights is not None:
        seen = f"The weights would be loaded from {config.init.weights}."
        would = "load them into a model that has values"
        load = Finding("init", "fixed", seen, setting="init.weights", effect="changed_result")
        yield run.policy.decide(load, would)
    else:
        seen = "It acts only on a model that is built on the meta device, or with init.weights."
        yield Finding("init", "not_needed", seen)

    for head in sorted(deferring_heads(run.model)):
        seen = f"Losses on large logits of {head} would run in chunks."
        yield Finding("loss", "fixed", seen, "", "loss.chunk_tokens", head, "same_result")

    is_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in run.model.parameters())
    requested = requested_keys(config.precision)
    if is_bf16 and BF16_UPDATES in requested:
        seen = "The weights are bf16. Their updates would be rounded stochastically."
        yield _optimizer_change(run, seen, BF16_UPDATES)
    elif is_bf16:
        seen = "The weights are bf16, in which small updates are lost to rounding."
        done = "A run measures how many. To keep them, set this key to fp32 or stochastic."
        yield Finding("precision", "warning", seen, done, BF16_UPDATES)
    if OPTIMIZER_STATE in requested:
        seen = "Adam's moments would be in 8 bits."
        yield _optimizer_change(run, seen, OPTIMIZER_STATE)

    seen = "It would check the labels of the first batches, and rescue one that cannot be stacked."
    yield Finding("collate", "not_needed", seen)
    seen = "It would check in the first steps that weights, gradients and loss are healthy."
    yield Finding("health", "not_needed", seen)


def _optimizer_change(run: Run, seen: str, setting: str) -> Finding:
    change = Finding("precision", "fixed", seen, setting=setting, effect="changed_result")
    return run.policy.decide(change, "change the optimizer")


def _as_with_real_weights(finding: Finding, config: Config) -> Finding:
    """Meta embeddings cannot be resized, so the fix warned. In a real run they would be."""
    is_growth = finding.topic in WARNING_TOPICS and finding.setting == "tokenizer.grow_embeddings"
    if is_growth and config.tokenizer.grow_embeddings:
        done = "They would grow if one is used."
        growth = dataclasses.replace(finding, status="fixed", done=done, effect="rescued")
        return Policy.of(config).decide(growth, "grow them if one is used")
    return finding


def _show_example(page: Page, tokenizer: Any, model: nn.Module) -> None:
    """Collate a conversation, or a pair if there is no chat template, and print its tokens."""
    sample: dict[str, Any]
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if getattr(tokenizer, "chat_template", None) and not has_encoder:
        page.heading(f"A conversation through fixkit.Collator ({MARK} marks a trained token)")
        sample = {"messages": [{"role": role, "content": text} for role, text in _TURNS]}
    else:
        page.heading(f"A prompt and its completion ({MARK} marks a trained token)")
        note = "The first line goes to the encoder, and the second is the decoder's labels."
        page.paragraph(note if has_encoder else "The tokenizer has no chat template.", label="  ")
        sample = {"prompt": _TURNS[0][1], "completion": f" {_TURNS[1][1]}"}
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batch = Collator(tokenizer, model=model if has_encoder else None)([sample])
    except Exception as error:  # A tokenizer's own errors have no common type.
        kind = "" if isinstance(error, FixkitError) else f"{type(error).__name__}: "
        page.paragraph(f"{kind}{error}", "yellow", label="  ")
        return
    show_sample(page, tokenizer, batch, has_encoder=has_encoder)
    for note in (str(warning.message) for warning in caught):
        if note.startswith("fixkit: "):
            page.paragraph(note.removeprefix("fixkit: "), "yellow", label="  ")
