"""The head's row is true of the training steps, in each mode and after a fault of our own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fixkit
from fixkit.faults import RAISE_VARIABLE
from fixkit.fixes.loss.chunked.loop import ChunkLoop
from fixkit.fixes.loss.deferred import intercept, patterns, record
from fixkit.report.finding import Finding
from tests.core.loss.support import (
    VOCAB,
    TinyLM,
    batch,
    fix,
    grads,
    loss_findings,
    own_loss,
    pair,
    statuses,
    summary,
)

IDS, LABELS = batch()
CHUNKED = [("fixed", "loss.chunk_tokens", "head")]
NOT_CHUNKED = [("not_needed", "loss.head", "head")]


def train(model, length=7):
    logits = model(IDS[:, :length])
    own_loss(logits, LABELS[:, :length]).backward()
    return logits


def validate(model):
    with torch.no_grad():
        own_loss(model(IDS), LABELS)


def test_only_a_training_step_makes_it_fixed():
    _, model, report = pair()
    assert summary(report) == NOT_CHUNKED
    validate(model)
    own_loss(model(IDS), LABELS)  # Validation that forgot no_grad.
    assert summary(report) == NOT_CHUNKED
    train(model)
    assert summary(report) == CHUNKED
    assert loss_findings(report)[0].effect == "same_result"


@pytest.mark.parametrize(
    "step",
    [
        lambda model: train(model, length=1),
        lambda model: model(IDS).cumsum(-1).sum().backward(),
        lambda model: (own_loss(z := model(IDS), LABELS) + z[0, -1, 0]).backward(),
        lambda model: train(model).sort(),
    ],
)
def test_validation_does_not_hide_that_training_was_not_chunked(step):
    _, model, report = pair()
    step(model)
    (before,) = loss_findings(report)
    validate(model)
    (after,) = loss_findings(report)
    assert summary(report) == NOT_CHUNKED
    assert (after.seen, after.effect, after.saved_bytes) == (before.seen, "none", 0)


def test_validation_in_full_does_not_hide_that_training_was_chunked():
    _, model, report = pair()
    train(model)
    before = report.findings
    with torch.no_grad():
        model(IDS).sort()
    assert report.findings == before


def test_saved_bytes_is_the_largest_so_far_and_the_row_changes_only_with_it(monkeypatch):
    _, model, report = pair()
    sizes = []
    for length in (3, 6, 4):
        train(model, length)
        sizes.append(loss_findings(report)[0].saved_bytes)
    assert sizes == [3 * length * VOCAB * 8 for length in (3, 6, 6)]
    train(model, 7).sort()
    assert loss_findings(report)[0].saved_bytes == sizes[-1]
    monkeypatch.setattr("fixkit.report.report._merged", None)
    for _ in range(2):
        train(model, 7).sort()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = TinyLM(), TinyLM().requires_grad_(False)


def test_each_head_keeps_its_row_and_a_teacher_is_part_of_the_step():
    model = Pair()
    report = fix(model)
    report.add(Finding("loss", "fixed", "Weighted.", setting="loss.weigh_by_tokens"))

    def heads():
        return {f.topic: f.status for f in loss_findings(report) if f.topic}

    assert heads() == {"student.head": "not_needed", "teacher.head": "not_needed"}
    train(model.student)
    assert heads() == {"student.head": "fixed", "teacher.head": "not_needed"}
    probs = model.teacher(IDS).softmax(-1)
    F.kl_div(model.student(IDS).log_softmax(-1), probs, reduction="sum").backward()
    assert heads() == {"student.head": "fixed", "teacher.head": "fixed"}


@pytest.mark.parametrize("no_grad", [False, True])
def test_a_teacher_of_which_a_few_tokens_are_read_is_not_said_to_be_unused(no_grad):
    unpatched, model = Pair(), Pair()
    model.load_state_dict(unpatched.state_dict())
    report = fix(model)
    answer = torch.arange(IDS.numel()).view_as(IDS) % 7 == 0
    for one in (unpatched, model):
        with torch.set_grad_enabled(not no_grad):
            probs = one.teacher(IDS)[answer].softmax(-1)
        F.kl_div(one.student(IDS)[answer].log_softmax(-1), probs, reduction="sum").backward()
    assert_close(grads(model.student), grads(unpatched.student))
    (row,) = [f for f in loss_findings(report) if f.topic == "teacher.head"]
    assert "computed where read" in row.message
    assert "has not run" not in row.message


def test_exact_chunks():
    _, model, _ = pair()
    report = fix(model, mode="exact")
    train(model)
    assert summary(report) == CHUNKED


@pytest.mark.parametrize(("chunk", "status"), [(4, "warning"), (None, "not_needed")])
def test_observe_changes_no_bit_and_warns_only_of_large_logits(chunk, status):
    unpatched, model, _ = pair()
    for one in (unpatched, model):
        torch.manual_seed(0)
        nn.utils.parametrizations.spectral_norm(one.head)  # Reading its weight changes its state.
    report = fix(model, chunk, mode="observe")
    assert type(train(model)) is type(train(unpatched))
    assert_close(grads(model), grads(unpatched), rtol=0, atol=0)
    assert_close(model.state_dict(), unpatched.state_dict(), rtol=0, atol=0)
    assert [(f.status, f.effect) for f in loss_findings(report)] == [(status, "none")]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (intercept, "is_being_transformed"),
        (intercept, "deferred_linear"),
        (record, "record_view"),
        (record, "record_token_wise"),
        (patterns, "match_scaled_logits"),
        (ChunkLoop, "run"),
    ],
)
def test_a_fault_of_our_own_gives_the_full_logits_and_a_warning(owner, name, monkeypatch):
    monkeypatch.delenv(RAISE_VARIABLE, raising=False)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1 / 0)
    *models, report = pair()
    for model in models:
        for _ in range(2):
            own_loss(model(IDS)[:, 1:] / 2 + IDS[:, 1:, None], LABELS[:, 1:]).backward()
    assert_close(*map(grads, models))
    assert statuses(report) == {"warning", "not_needed"}
    assert type(models[1](IDS)) is torch.Tensor


def test_the_user_s_own_error_is_no_fault_of_ours(monkeypatch):
    monkeypatch.delenv(RAISE_VARIABLE, raising=False)
    _, model, report = pair()
    for mistake in (lambda z: z.view(5, 5), lambda z: z[torch.tensor([9])], lambda z: z.topk(99)):
        with pytest.raises((RuntimeError, IndexError)) as caught:
            mistake(model(IDS))
        assert not isinstance(caught.value, fixkit.FixkitError)
    assert "warning" not in statuses(report)
