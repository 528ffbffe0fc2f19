import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fixkit
from fixkit import FixkitError, linear_cross_entropy, linear_kl_div, linear_log_probs
from tests.core.loss.support import Meter, backward

REDUCTIONS = ["mean", "sum", "none"]


def head(tokens=(3, 11), hidden=8, vocab=29, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    shapes = [(*tokens, hidden), (vocab, hidden), (vocab,)]
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def labels_for(hidden, weight):
    labels = torch.randint(len(weight), hidden.shape[:-1])
    return labels.masked_fill(torch.rand(labels.shape) < 0.3, -100)


def outcome(function, inputs):
    for tensor in inputs:
        tensor.grad = None
    result = function()
    backward(result)
    return result, [tensor.grad for tensor in inputs]


def logits_of(hidden, weight, bias=None, scale=1.0, softcap=None):
    logits = F.linear(hidden, weight, bias) * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("chunk", [1, 5, None])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.3},
        {"softcap": 2.0, "scale": 1.5},
        {"label_smoothing": 0.2},
        {"z_loss": 0.01},
        {"class_weights": True},
        {"class_weights": True, "label_smoothing": 0.1, "z_loss": 0.1, "softcap": 3.0},
    ],
    ids=str,
)
def test_cross_entropy_equals_torch(options, chunk, reduction):
    inputs = hidden, weight, bias = head()
    labels = labels_for(hidden, weight)
    weights = torch.rand(len(weight), dtype=torch.float64) if "class_weights" in options else None
    options = {**options, "class_weights": weights}

    def plain():
        logits = logits_of(*inputs, options.get("scale", 1), options.get("softcap"))
        smoothing = options.get("label_smoothing", 0)
        losses = F.cross_entropy(
            logits.transpose(1, 2), labels, weights, reduction="none", label_smoothing=smoothing
        )
        counts = (labels != -100) * (1 if weights is None else weights[labels.clamp(min=0)])
        losses = losses + options.get("z_loss", 0) * logits.logsumexp(-1).square() * counts
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]

    def ours():
        return linear_cross_entropy(
            hidden, weight, labels, bias=bias, reduction=reduction, chunk_tokens=chunk, **options
        )

    assert_close(outcome(ours, inputs), outcome(plain, inputs))


def test_log_probs_equal_torch():
    inputs = hidden, weight, bias = head()
    labels = labels_for(hidden, weight)

    def plain():
        log_probs = logits_of(*inputs, 0.5).log_softmax(-1)
        return log_probs.gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100)

    def ours():
        return linear_log_probs(hidden, weight, labels, bias=bias, scale=0.5, chunk_tokens=4)

    assert_close(outcome(ours, inputs), outcome(plain, inputs))


def divergence(student, teacher, direction, beta=0.3):
    log_q, log_p = student.log_softmax(-1), teacher.detach().log_softmax(-1)

    def kl(a, b):
        return (a.exp() * (a - b)).sum(-1)

    if direction == "js":
        log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
        return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    return kl(log_p, log_q) if direction == "forward" else kl(log_q, log_p)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "js"])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_divergence_equals_torch(softcap, direction, reduction):
    student, teacher = head(), head(hidden=12, seed=1)
    mask = torch.rand(3, 11) < 0.7

    def plain():
        logits = logits_of(*student, 0.7, softcap) / 2, logits_of(*teacher, 1.2, softcap) / 2
        per_token = divergence(*logits, direction) * mask * 4
        return {"none": per_token, "sum": per_token.sum(), "mean": per_token.sum() / mask.sum()}[
            reduction
        ]

    def ours():
        return linear_kl_div(
            *student[:2],
            *teacher[:2],
            bias=student[2],
            teacher_bias=teacher[2],
            scale=0.7,
            teacher_scale=1.2,
            softcap=softcap,
            teacher_softcap=softcap,
            mask=mask.long(),
            temperature=2,
            direction=direction,
            beta=0.3,
            reduction=reduction,
            chunk_tokens=4,
        )

    assert_close(outcome(ours, student + teacher), outcome(plain, student + teacher))


class Tokens:
    def __init__(self, names):
        self.vocab = {name: index for index, name in enumerate(names)}

    def get_vocab(self):
        return self.vocab

    def __len__(self):
        return len(self.vocab)


NAMES = [f"t{index}" for index in range(60)]


@pytest.mark.parametrize(
    ("options", "width"),
    [({}, 64), ({"vocab_size": 60}, 60), ({"tokenizers": (Tokens(NAMES), Tokens(NAMES))}, 60)],
)
def test_heads_padded_to_different_widths_use_the_shared_ids(options, width):
    student, teacher = head(vocab=64)[:2], head(vocab=72, seed=1)[:2]

    def plain():
        logits = logits_of(*student)[..., :width], logits_of(*teacher)[..., :width]
        return divergence(*logits, "forward").mean()

    ours = outcome(lambda: linear_kl_div(*student, *teacher, chunk_tokens=8, **options), student)
    assert_close(ours, outcome(plain, student))


def test_different_token_maps_are_refused():
    tokenizers = Tokens(NAMES), Tokens([*NAMES[:5], "other", *NAMES[6:]])
    with pytest.raises(FixkitError, match="id 5 is 't5' to the student and 'other'"):
        linear_kl_div(*head(vocab=64)[:2], *head(vocab=72)[:2], tokenizers=tokenizers)


@pytest.mark.parametrize("direction", ["forward", "reverse", "js"])
def test_a_token_with_a_logit_of_minus_inf_in_both_models_adds_nothing(direction):
    student, teacher = head()[:2], head(seed=1)[:2]
    minus_inf = torch.zeros(29, dtype=torch.float64)
    minus_inf[-1] = -torch.inf

    def run(**options):
        return outcome(
            lambda: linear_kl_div(*student, *teacher, direction=direction, **options), student
        )

    assert_close(run(bias=minus_inf, teacher_bias=minus_inf), run(vocab_size=28))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [(3, 11), (0,)])
def test_no_label_token_gives_zero_loss_and_gradients(tokens, reduction):
    inputs = hidden, weight, bias = head(tokens)
    nothing = torch.full(tokens, -100)
    for function in (
        lambda: linear_cross_entropy(hidden, weight, nothing, bias=bias, reduction=reduction),
        lambda: linear_kl_div(
            hidden, weight, hidden, -weight, bias=bias, mask=nothing > 0, reduction=reduction
        ),
    ):
        loss, grads = outcome(function, inputs)
        assert all((tensor == 0).all() for tensor in (loss, *grads))


def test_backward_twice_and_a_changed_weight_behave_as_in_torch():
    hidden, weight, _ = head()
    loss = linear_cross_entropy(hidden, weight, labels_for(hidden, weight), chunk_tokens=4)
    first = torch.autograd.grad(3 * loss, [hidden, weight], retain_graph=True)
    assert_close(torch.autograd.grad(3 * loss, [hidden, weight]), first)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()

    losses = linear_log_probs(hidden, weight, labels_for(hidden, weight))
    with torch.no_grad():
        weight += 1
    with pytest.raises(FixkitError, match="changed in place"):
        losses.sum().backward()


def test_inputs_that_torch_would_not_save_may_change_before_the_backward_pass():
    def gradients(change):
        torch.manual_seed(0)
        inputs = [torch.randn(shape, requires_grad=True) for shape in [(40, 8), (37, 8), (37,)]]
        hidden, weight, bias = (tensor.clone() for tensor in inputs)
        with torch.autocast("cpu", torch.bfloat16):
            loss = linear_cross_entropy(hidden, weight, torch.arange(40) % 37, bias=bias)
        change(hidden), change(bias)
        return torch.autograd.grad(loss, inputs)

    assert_close(gradients(torch.Tensor.zero_), gradients(torch.clone), rtol=0, atol=0)


def test_a_second_derivative_is_refused():
    hidden, weight, _ = head()
    loss = linear_cross_entropy(hidden, weight, labels_for(hidden, weight))
    with pytest.raises(FixkitError, match="second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)


@pytest.mark.parametrize(("frozen", "matmuls"), [(False, 3), (True, 2)])
def test_the_cost_is_the_matmuls_over_the_kept_tokens(frozen, matmuls):
    hidden, weight, _ = head((256,), vocab=500)
    weight.requires_grad_(not frozen)
    labels = labels_for(hidden, weight)
    with Meter() as meter:
        linear_cross_entropy(hidden, weight, labels, chunk_tokens=4).backward()
    assert meter.multiplications == matmuls * (labels != -100).sum() * weight.numel()
    assert meter.largest <= weight.numel()


def errors_against_fp32(function, dtype, scale=1.0):
    """Return the distance of the loss and both gradients from an fp32 run on the same numbers."""
    hidden, weight, _ = head((1024,), hidden=32, vocab=300, dtype=dtype)
    labels = labels_for(hidden, weight)
    wide = [tensor.detach().float().requires_grad_() for tensor in (hidden, weight)]
    exact = F.cross_entropy(F.linear(*wide), labels)
    (exact * scale).backward()
    loss = function(hidden, weight, labels)
    (loss * scale).backward()
    pairs = [(loss, exact), (hidden.grad, wide[0].grad), (weight.grad, wide[1].grad)]
    return torch.stack([(a.float() - b).norm() / b.norm() for a, b in pairs]).detach()


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 1024.0)])
def test_half_precision_is_no_worse_than_naive_code_at_any_chunk_count(dtype, scale):
    def chunked(chunk):
        return errors_against_fp32(
            lambda *args: linear_cross_entropy(*args, chunk_tokens=chunk), dtype, scale
        )

    def by_hand(hidden, weight, labels):
        return F.nll_loss(F.linear(hidden, weight).log_softmax(-1).float(), labels).to(dtype)

    naive = errors_against_fp32(by_hand, dtype, scale)
    one, many = chunked(1024), chunked(1)
    assert (one <= naive).all()
    assert (many <= naive).all()
    assert_close(many[1:], one[1:], rtol=0.01, atol=0)


def test_fp32_weights_under_autocast():
    inputs = hidden, weight, bias = head(dtype=torch.float32)
    labels = labels_for(hidden, weight)

    def under_autocast(function):
        with torch.autocast("cpu", torch.bfloat16):
            return function()

    def plain():
        return F.cross_entropy(F.linear(*inputs).transpose(1, 2), labels)

    def ours():
        return linear_cross_entropy(hidden, weight, labels, bias=bias, chunk_tokens=4)

    loss, grads = outcome(lambda: under_autocast(ours), inputs)
    unpatched_loss, unpatched_grads = outcome(lambda: under_autocast(plain), inputs)
    assert_close(loss, unpatched_loss)
    for grad, unpatched in zip(grads, unpatched_grads, strict=True):
        assert grad.dtype == torch.float32
        assert (grad - unpatched).norm() <= torch.finfo(torch.bfloat16).eps * unpatched.norm()


def test_no_argument_is_changed():
    inputs = hidden, weight, bias = head()
    labels = labels_for(hidden, weight)
    before = [tensor.detach().clone() for tensor in (*inputs, labels)]
    linear_cross_entropy(hidden, weight, labels, bias=bias, softcap=2.0).backward()
    linear_kl_div(hidden, weight, hidden, weight, temperature=2.0).backward()
    assert_close([*inputs, labels], before, rtol=0, atol=0)


HIDDEN, WEIGHT, _ = head()
LABELS = torch.zeros(3, 11, dtype=torch.long)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"labels": LABELS + 29}, "Label 29 .* ids 0 to 28"),
        ({"labels": LABELS - 1}, "Label -1 .* -100 marks"),
        ({"labels": LABELS[:, 1:]}, r"labels has shape \[3, 10\] but must have shape \[3, 11\]"),
        ({"labels": LABELS.float()}, "integer token ids"),
        ({"labels": [1, 2]}, "labels must be a tensor"),
        ({"weight": WEIGHT.T}, r"\[vocabulary, hidden size\]"),
        ({"weight": WEIGHT.to(torch.int8)}, "floating-point"),
        ({"bias": torch.zeros(3)}, "bias has shape"),
        ({"class_weights": torch.ones(3)}, "class_weights has shape"),
        ({"reduction": "avg"}, "mean, sum, none"),
        ({"softcap": 0}, "softcap is 0"),
        ({"scale": torch.ones(())}, "scale must be a number"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"chunk_tokens": 0}, "chunk_tokens is 0"),
    ],
)
def test_bad_cross_entropy_arguments_are_named(changes, cause):
    with pytest.raises(fixkit.FixkitError, match=cause):
        linear_cross_entropy(**{"hidden": HIDDEN, "weight": WEIGHT, "labels": LABELS, **changes})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"temperature": 0}, "temperature is 0. It must be a finite number above zero"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"teacher_hidden": HIDDEN[:2]}, "the same tokens as hidden"),
        ({"teacher_weight": WEIGHT.T}, "teacher_weight"),
        ({"mask": torch.ones(3)}, "mask has shape"),
        ({"mask": LABELS - 100}, "labels != -100"),
        ({"direction": "both"}, "forward, reverse, js"),
        ({"direction": "js", "beta": 1}, "strictly between"),
        ({"vocab_size": 30}, "from 1 to 29"),
    ],
)
def test_bad_divergence_arguments_are_named(changes, cause):
    teacher = {"teacher_hidden": HIDDEN, "teacher_weight": WEIGHT}
    with pytest.raises(FixkitError, match=cause):
        linear_kl_div(HIDDEN, WEIGHT, **{**teacher, **changes})
