"""Users' code on logits gives the unpatched values and gradients, chunked where we promise."""

import copy
import io
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from fixkit import FixkitError
from fixkit.common.text import listed
from fixkit.fixes.loss.deferred import evaluate
from tests.core.loss.support import (
    LENGTH,
    VOCAB,
    backward,
    batch,
    grads,
    loss_findings,
    pair,
    statuses,
    summary,
    use_of,
)

IDS, LABELS = batch()
MASK = LABELS != -100
SAFE = LABELS.clamp(min=0)
WEIGHTS = torch.linspace(0.5, 2, VOCAB, dtype=torch.float64)


def own_loss(z):
    return F.cross_entropy(z.view(-1, VOCAB), LABELS.view(-1))


def distillation(z, teacher):
    teacher_probs = F.softmax(teacher / 2, dim=-1)
    terms = torch.nn.KLDivLoss(reduction="none")(F.log_softmax(z / 2, dim=-1), teacher_probs)
    mask = MASK.unsqueeze(-1)
    return 0.8 * own_loss(z) + (terms * mask).sum() / mask.sum() * 4


def smoothing_by_hand(z, _):
    log_probs = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    nll = log_probs.gather(dim=-1, index=SAFE[:, 1:, None])
    smooth = log_probs.sum(dim=-1, keepdim=True, dtype=torch.float64)
    nll.masked_fill_(~MASK[:, 1:, None], 0.0)
    smooth.masked_fill_(~MASK[:, 1:, None], 0.0)
    return 0.9 * nll.sum() + 0.1 * smooth.sum() / VOCAB


def smoothing_by_scatter(z, _):
    log_probs = z.flatten(0, 1).log_softmax(-1)
    with torch.no_grad():
        wanted = torch.zeros_like(log_probs)
        wanted.fill_(0.1 / (VOCAB - 1))
        wanted.scatter_(1, SAFE.view(-1, 1), 0.9)
    return torch.mean(torch.sum(-wanted * log_probs, dim=-1))


def selected_distillation(z, teacher):
    mask = MASK.unsqueeze(-1).expand_as(z)
    z, teacher = (torch.masked_select(t, mask).view(-1, VOCAB) for t in (z, teacher))
    return F.kl_div(z.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def scaled_in_place(z, _):
    shifted = z[:, 1:]
    before = z * 1.0
    z /= 2
    z.masked_fill_(torch.arange(VOCAB) == 3, -1e4)
    return shifted.logsumexp(-1), before.amax(-1), own_loss(z)


def operand_changed_later(z, _):
    shift = torch.ones(VOCAB, dtype=z.dtype)
    moved = z + shift
    shift.mul_(WEIGHTS)
    return moved.logsumexp(-1)


def labels_changed_later(z, _):
    labels = SAFE.clone()
    losses = F.cross_entropy(z.transpose(1, 2), labels.clone(), reduction="none")
    labels.zero_()
    return losses.mul_(2)


def jensen_shannon(z, teacher):
    student, teacher = z.log_softmax(-1), teacher.log_softmax(-1)
    beta = torch.tensor(0.3, dtype=student.dtype)
    mixture = torch.logsumexp(torch.stack([student + (1 - beta).log(), teacher + beta.log()]), 0)
    first, second = (
        F.kl_div(mixture, side, reduction="none", log_target=True) for side in (teacher, student)
    )
    return (beta * first + (1 - beta) * second)[MASK].sum()


def concatenated_responses(z, teacher):
    spans = [(0, slice(1, 7)), (1, slice(0, 5)), (2, slice(2, 7))]
    student = torch.cat([z[span] for span in spans])
    return F.kl_div(
        student.log_softmax(-1), torch.cat([teacher[s] for s in spans]).softmax(-1), reduction="sum"
    )


def two_heads_concatenated(z, teacher):
    both, labels = torch.cat([z, teacher], 1), torch.cat([LABELS, SAFE], 1)
    return (
        F.cross_entropy(both[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
        both.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]),
        tuple(both.max(-1)),
        (both > 1).any(-1),
        F.mse_loss(both, torch.cat([teacher * 2, z[:, :5], z[:, :2].tanh()], 1)),
    )


CHUNKED = {
    "jensen-shannon": jensen_shannon,
    "concatenated responses": concatenated_responses,
    "two heads concatenated": two_heads_concatenated,
    "ensemble": lambda z, t: torch.stack([z, t, z / 2], 2).softmax(-1).mean(2).log().sum(-1),
    "stacked columns": lambda z, t: torch.stack([z[..., :20], t[..., 9:29]]).logsumexp(-1),
    "own loss": lambda z, _: own_loss(z),
    "shifted": lambda z, _: F.cross_entropy(
        z[:, :-1].contiguous().view(-1, VOCAB), LABELS[:, 1:].reshape(-1), reduction="sum"
    ),
    "class axis second": lambda z, _: F.cross_entropy(z.permute(0, 2, 1) * 2, LABELS),
    "time first": lambda z, _: F.cross_entropy(
        z.transpose(0, 1).exp().flatten(0, 1), SAFE.T.flatten()
    ),
    "weights and smoothing": lambda z, _: torch.nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)(
        z[MASK], LABELS[MASK]
    ),
    "soft cap": lambda z, _: own_loss(torch.tanh(z / 3) * 3),
    "added bias": lambda z, _: own_loss(z + WEIGHTS),
    "padded head": lambda z, _: F.cross_entropy(z[..., :30].reshape(-1, 30), SAFE.view(-1) % 30),
    "middle columns": lambda z, _: z[..., 5:20].logsumexp(-1),
    "soft labels": lambda z, t: F.cross_entropy(
        z.flatten(0, 1), t.softmax(-1).flatten(0, 1), label_smoothing=0.1
    ),
    "nll": lambda z, _: F.nll_loss(z.log_softmax(-1).flatten(0, 1), LABELS.flatten(), WEIGHTS),
    "nll of probabilities": lambda z, _: F.nll_loss(z.softmax(-1).flatten(0, 1), LABELS.flatten()),
    "two losses": lambda z, _: (own_loss(z), own_loss(z * 0.5), z.logsumexp(-1).square().mean()),
    "one sample at a time": lambda z, _: [
        F.cross_entropy(a, b) for a, b in zip(z, SAFE, strict=True)
    ],
    "distillation": distillation,
    "distillation by token": lambda z, t: (
        F.kl_div(z.log_softmax(-1), t.log_softmax(-1), reduction="none", log_target=True)
        * (MASK[..., None] * 0.5)
    ).sum(-1),
    "selected distillation": selected_distillation,
    "reverse distillation": lambda z, t: F.kl_div(
        t.log_softmax(-1), z.softmax(-1), reduction="sum"
    ),
    "self distillation": lambda z, _: F.kl_div(
        z[:, 1:].log_softmax(-1), z[:, :-1].detach().softmax(-1), reduction="sum"
    ),
    "squared error": lambda z, t: F.mse_loss(z, t),
    "preference": lambda z, _: (
        torch.gather(z.log_softmax(-1), 2, SAFE.unsqueeze(2)).squeeze(2) * MASK
    ).sum(-1),
    "preference by logsumexp": lambda z, _: (
        z.gather(-1, SAFE[..., None])[..., 0] - torch.stack([sample.logsumexp(-1) for sample in z])
    ),
    "smaller index": lambda z, _: z.log_softmax(-1).gather(2, SAFE[:, 1:, None]),
    "take along": lambda z, _: torch.take_along_dim(z, SAFE[..., None], dim=2),
    "paired indices": lambda z, _: z.flatten(0, 1).softmax(1)[torch.arange(21), SAFE.view(-1)],
    "a few columns": lambda z, _: z[..., [3, -1]],
    "smoothing by hand": smoothing_by_hand,
    "smoothing by scatter": smoothing_by_scatter,
    "entropy": lambda z, _: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "entropy by logsumexp": lambda z, _: z.logsumexp(-1) - torch.sum(z.softmax(-1) * z, axis=-1),
    "categorical": lambda z, _: torch.distributions.Categorical(logits=z).entropy(),
    "accuracy": lambda z, _: (z.argmax(-1) == LABELS, z.detach().argmin(dim=2, keepdim=True)),
    "top five": lambda z, _: tuple(z.topk(5, dim=-1)),
    "confidence": lambda z, _: (z.softmax(-1).max(-1).values, torch.min(z, dim=-1)[1]),
    "statistics": lambda z, _: (z.mean(), z.mean((0, 2)), z.detach().abs().max(), z.isnan().any()),
    "count": lambda z, _: (z > 0).sum(-1),
    "scaled in place": scaled_in_place,
    "operand changed later": operand_changed_later,
    "labels changed later": labels_changed_later,
    "last token": lambda z, _: z.detach()[:, -1, :].float().cumsum(-1),
    "last token after a large operand": lambda z, _: F.cross_entropy(
        (z + torch.ones(z.shape, dtype=z.dtype))[:, -1], SAFE[:, -1]
    ),
    "index select": lambda z, _: z.index_select(1, torch.tensor([0, 0, 3])).logsumexp(-1),
    "squeezed in place": lambda z, _: z.unsqueeze_(0).logsumexp(-1),
}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, copy):
        return z.clone() if copy else z.view_as(z)

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


class ReverseWithInnerGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        with torch.enable_grad():
            return z * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def written_through_a_view(z, _):
    doubled, first = z * 2, z[0]
    loss = own_loss(z)
    z[:, :, 3] = -5.0
    first.mul_(3)
    return loss, own_loss(z), doubled.sum(-1), first.sum(-1), own_loss(Reverse.apply(z, True))


def written_without_autograd(z, _):
    with torch.no_grad():
        z.mul_(3)
    z.data.add_(WEIGHTS)
    return own_loss(z)


def hooked_after_the_loss(z, _):
    loss = own_loss(z / 2)
    z.register_hook(lambda grad: grad.clamp(-0.001, 0.001))
    return loss


def retained_after_reading(z, _):
    loss = own_loss(z)
    z.tolist()
    z.retain_grad()
    loss.backward()
    return z.grad


def gradient_penalty(z, teacher):
    loss = distillation(z, teacher)
    (grad,) = torch.autograd.grad(loss, z, create_graph=True)
    return loss + grad.square().sum()


def started_from_the_logits(z, _):
    z.softmax(-1).backward(WEIGHTS.expand(z.shape))
    return z.detach().sum()


def operand_rewritten(z, _):
    scale = z.logsumexp(-1, keepdim=True) * 1
    moved = z - scale
    scale.mul_(5)
    return moved.exp().amax(-1), scale


def read_in_inference_mode(z, _):
    with torch.inference_mode():
        z.std()
    return own_loss(z), z[0] * 2


def new_data(z, _):
    z.data = torch.ones(z.shape, dtype=z.dtype) * WEIGHTS
    return own_loss(z)


def made_a_leaf_in_place(z, _):
    leaf = (z * 2).detach_().requires_grad_()
    own_loss(leaf).backward()
    return leaf.grad


def dropped_out(z, _):
    torch.manual_seed(0)
    return own_loss(F.dropout(z, 0.5))


def saved_and_loaded(z, _):
    file = io.BytesIO()
    torch.save(z, file)
    assert b"fixkit" not in file.getvalue()
    copies = pickle.loads(pickle.dumps(z.detach())), copy.deepcopy(z.detach())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True).detach(), copies


COMPUTED_IN_FULL = {
    "sort": lambda z, _: z.sort(-1).values,
    "matmul": lambda z, _: z.softmax(-1) @ WEIGHTS,
    "softmax over time": lambda z, _: z.softmax(1).sum(-1),
    "sum over time": lambda z, _: z.sum(1),
    "cat along the vocabulary": lambda z, t: torch.cat([z, t], -1).mean(-1),
    "cat with a tensor": lambda z, _: torch.cat([z, WEIGHTS.expand(z.shape)]).mean(-1),
    "cat, then sorted": lambda z, t: torch.cat([z, t]).sort().values,
    "cat, hooked after the loss": lambda z, t: hooked_after_the_loss(
        torch.cat([z[:, :2], t[:, 2:]], 1), None
    ),
    "flattened": lambda z, _: z.view(-1)[5:50:3] * 2,
    "column": lambda z, _: z[..., 4] + 1,
    "after a chunked loss": lambda z, _: (own_loss(z), z.cumsum(-1), own_loss(z)),
    "numpy": lambda z, _: torch.from_numpy(z.detach().cpu().numpy()),
    "text": lambda z, _: torch.tensor(list(repr(z.detach()).encode())),
    "custom function": lambda z, _: own_loss(Reverse.apply(z, False) * 2),
    "custom function that copies": lambda z, _: own_loss(Reverse.apply(z, True)),
    "custom function with grad on": lambda z, _: own_loss(ReverseWithInnerGraph.apply(z)),
    "copied into a tensor": lambda z, _: torch.zeros(z.shape, dtype=z.dtype).copy_(z),
    "written through a view": written_through_a_view,
    "written without autograd": written_without_autograd,
    "hooked after the loss": hooked_after_the_loss,
    "retained after reading": retained_after_reading,
    "gradient penalty": gradient_penalty,
    "started from the logits": started_from_the_logits,
    "operand rewritten": operand_rewritten,
    "read in inference mode": read_in_inference_mode,
    "numpy axis": lambda z, _: z.sum(numpy.int64(2)),
    "most columns": lambda z, _: (z[..., torch.arange(30)], z.topk(VOCAB).values),
    "made a leaf in place": made_a_leaf_in_place,
    "dropped out": dropped_out,
    "saved and loaded": saved_and_loaded,
}


def compare(code, *, teacher_learns=False):
    """Run ``code(student logits, teacher logits)`` both ways. Return whether none were stored."""
    students, teachers = pair(), pair(seed=1, hidden=6)
    outcomes = []
    for student, teacher in zip(students[:2], teachers[:2], strict=True):
        with torch.set_grad_enabled(teacher_learns):
            teacher_logits = teacher(IDS)
        logits = student(IDS)
        uses = [use_of(z) for z in (logits, teacher_logits) if student is students[1]]
        result = code(logits, teacher_logits)
        backward(result)
        outcomes.append((result, grads(student, teacher)))
    assert_close(outcomes[1], outcomes[0])
    assert "warning" not in statuses(students[2]) | statuses(teachers[2])
    if uses[0].is_full:
        assert statuses(students[2]) == {"not_needed"}
    return not any(use.is_full for use in uses)


@pytest.mark.parametrize("teacher_learns", [False, True])
@pytest.mark.parametrize("name", CHUNKED)
def test_chunked(name, teacher_learns):
    assert compare(CHUNKED[name], teacher_learns=teacher_learns)


@pytest.mark.parametrize("name", COMPUTED_IN_FULL)
def test_any_other_use_is_right_and_reported(name):
    assert not compare(COMPUTED_IN_FULL[name])


def test_assigning_data_is_right():
    compare(new_data)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CHUNKED)
def test_chunked_without_gradients(name, mode):
    students, teachers = pair(), pair(seed=1, hidden=6)
    with mode():
        logits = [student(IDS) for student in students[:2]]
        use = use_of(logits[1])
        unpatched, fixed = (CHUNKED[name](logits[i], teachers[i](IDS)) for i in (0, 1))
    assert_close(fixed, unpatched)
    assert not use.is_full


@pytest.mark.parametrize("name", CHUNKED)
def test_dtypes_under_autocast_are_the_unpatched_ones(name):
    students, teachers = (pair(seed, torch.float32) for seed in (0, 1))
    results = []
    for student, teacher in zip(students[:2], teachers[:2], strict=True):
        with torch.autocast("cpu", torch.bfloat16):
            try:
                result = CHUNKED[name](student(IDS), teacher(IDS).detach())
            except RuntimeError:  # float64 class weights do not go with these logits.
                result = None
        results.append(tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape), result))
    assert results[1] == results[0]


@pytest.mark.parametrize(
    "name",
    ["own loss", "shifted", "soft cap", "padded head", "nll", "preference", "distillation"],
)
def test_known_losses_are_fused(name, monkeypatch):
    monkeypatch.delattr(evaluate, "ExpressionOp")
    assert compare(CHUNKED[name])


def test_the_report_names_the_operation_and_the_line():
    _, model, report = pair()
    model(IDS).sort()
    line = test_the_report_names_the_operation_and_the_line.__code__.co_firstlineno + 2
    assert summary(report) == [("not_needed", "loss.head", "head")]
    assert "sort" in loss_findings(report)[0].seen
    assert f"test_deferred_ops.py:{line} " in loss_findings(report)[0].seen


def test_the_line_is_the_user_s_when_another_part_of_fixkit_reads_the_logits():
    _, model, report = pair()
    listed(map(repr, [model(IDS)]))
    assert "test_deferred_ops.py:" in loss_findings(report)[0].seen


def test_a_learned_temperature_and_bias_get_their_gradients():
    outcomes = []
    for model in pair()[:2]:
        learned = [torch.full(s, 1.5, requires_grad=True) for s in [(), (VOCAB,), (LENGTH, 1)]]
        z = (model(IDS) / learned[0] + learned[1]) * learned[2]
        (own_loss(z) + z.logsumexp(-1).square().sum()).backward()
        outcomes.append((grads(model), [tensor.grad for tensor in learned]))
    assert_close(*outcomes)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_no_label_token_gives_the_unpatched_loss_and_zero_gradients(reduction):
    def code(z, _):
        loss = F.cross_entropy(z.view(-1, VOCAB), torch.full((21,), -100), reduction=reduction)
        return loss if reduction == "mean" else loss / torch.tensor(0)

    for model in pair()[:2]:
        loss = code(model(IDS), None)
        loss.backward()
        assert loss.isnan()
        assert all((grad == 0).all() for grad in grads(model))


def test_a_label_out_of_range_is_named():
    _, model, _ = pair()
    with pytest.raises(FixkitError, match=r"Label 37 .* ids 0 to 36"):
        F.cross_entropy(model(IDS).view(-1, VOCAB), torch.full((21,), VOCAB))


def test_mismatched_shapes_get_the_unpatched_error():
    for model in pair()[:2]:
        with pytest.raises(ValueError, match="batch_size"):
            F.cross_entropy(model(IDS).view(-1, VOCAB), SAFE.view(-1)[1:])
        with pytest.raises(RuntimeError, match="must match the size"):
            model(IDS) + torch.ones(5)
