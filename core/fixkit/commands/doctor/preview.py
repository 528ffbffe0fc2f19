"""Runs the fixes on a model that has no weights, to show what they would report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from fixkit.commands.doctor.example import show_example
from fixkit.commands.page import Page
from fixkit.commands.plan.models import build_model
from fixkit.config.schema import Config
from fixkit.errors import FixkitError
from fixkit.fixes.precision import cures
from fixkit.fixes.tokenizer.normalize import WARNING_TOPICS
from fixkit.report.config import ReportConfig
from fixkit.report.finding import Finding
from fixkit.report.report import Report
from fixkit.report.terminal import print_findings
from fixkit.run import Run
from fixkit.session import Session


def show_model(page: Page, source: str, config: Config | None) -> bool:
    """Print each fix's findings, and an example. Return False if a fix would stop the run."""
    session = Session(config or Config())
    session.report = Report(ReportConfig(enabled=False))  # It must not write report.path.
    model = build_model(session.plugins, source)
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    tokenizer = _load_tokenizer(session, source)
    run = session.describe(
        model, tokenizer=tokenizer, training=True, optimizer_class=torch.optim.AdamW
    )
    for fix in ("tokenizer", "precision", "loss"):
        try:
            session.fix(run, fix)
        except FixkitError:
            pass  # It is in the report, as "stopped".
        except Exception as error:  # Of a tokenizer or a plugin. A run would end with it too.
            run.report.add(Finding(fix, "stopped", f"{type(error).__name__}: {error}"))
    for finding in _needing_a_run(run):
        off = Finding(finding.fix, "not_needed", "Turned off in the config.")
        run.report.add(finding if getattr(run.config, finding.fix).enabled else off)

    page.heading(f"Model {source}")
    count = sum(parameter.numel() for parameter in model.parameters())
    page.paragraph(f"{type(model).__name__}, {count:,} parameters, loaded in {dtype}.", label="  ")
    if config is None:
        page.paragraph("The config is broken, so the defaults stand in for it.", label="  ")
    findings = [_with_weights(finding, session.config) for finding in run.report.findings]
    title = "What the fixes would do, with every weight trained by AdamW"
    print_findings(findings, title=title, stderr=False)
    stopped = {finding.fix for finding in findings if finding.status == "stopped"}
    if tokenizer is not None and "tokenizer" not in stopped:
        show_example(page, tokenizer, model)
    return not stopped


def _load_tokenizer(session: Session, source: str) -> Any:
    try:
        return session.plugins.hook.fixkit_load_tokenizer(source=source)
    except FixkitError as error:
        session.report.add(Finding("tokenizer", "warning", str(error), "It was not checked."))
        return None


def _needing_a_run(run: Run) -> Iterator[Finding]:
    """Speak for the fixes that act on weights, batches or steps, of which there are none here."""
    config = run.config
    if config.init.weights is not None:
        seen = f"The weights would be loaded from {config.init.weights}."
        yield Finding("init", "fixed", seen, setting="init.weights")
    else:
        seen = "It acts only on a model that is built on the meta device, or with init.weights."
        yield Finding("init", "not_needed", seen)

    is_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in run.model.parameters())
    asked = cures.asked(config.precision)
    if is_bf16 and cures.ROUNDING in asked:
        seen = "The weights are bf16. Their updates would be rounded stochastically."
        yield Finding("precision", "fixed", seen, setting=cures.ROUNDING)
    elif is_bf16:
        seen = "The weights are bf16, in which small updates are lost to rounding."
        done = "A run measures the share. The cures are fp32 and stochastic."
        yield Finding("precision", "warning", seen, done, cures.ROUNDING)
    if cures.STATE in asked:
        yield Finding("precision", "fixed", "Adam's moments would be in 8 bits.", "", cures.STATE)

    seen = "It acts only on a batch that cannot be stacked, or whose EOS is masked as padding."
    yield Finding("collate", "not_needed", seen)
    seen = "It would check in the first steps that weights, gradients and loss are sound."
    yield Finding("health", "not_needed", seen)


def _with_weights(finding: Finding, config: Config) -> Finding:
    """Embeddings without values cannot grow. In a run they have values."""
    is_growth = finding.topic in WARNING_TOPICS and finding.setting == "tokenizer.grow_embeddings"
    if is_growth and config.tokenizer.grow_embeddings:
        return dataclasses.replace(finding, status="fixed", done="They would grow.")
    return finding
