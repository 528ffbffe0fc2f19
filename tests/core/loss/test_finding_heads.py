"""A model that names no head is chunked all the same, and one that has none is left alone."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fixkit
from tests.core.loss.support import Meter, grads, loss_findings, own_loss, statuses, summary

BATCH, LENGTH, HIDDEN, VOCAB, CHUNK = 2, 24, 4, 100, 8
IDS = torch.randint(VOCAB, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
WIDE = 49_152  # With it, the default chunk has 256 tokens.
LONG_IDS = torch.arange(600).view(2, -1)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


class LM(nn.Module):
    """``project`` makes the logits, from the model and its hidden states."""

    def __init__(self, project, vocab=VOCAB, wte=nn.Embedding, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)
        self.wte, self.wpe = wte(vocab, HIDDEN), nn.Embedding(16, HIDDEN)
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, 16), nn.GELU(), nn.Linear(16, HIDDEN))
        self.project = project

    def hidden(self, ids):
        return self.mlp(self.wte(ids) + self.wpe(torch.arange(ids.shape[1]) % 16))

    def forward(self, ids):
        return self.project(self, self.hidden(ids))


class TwoWay(nn.Embedding):
    def forward(self, input, unembed=False):
        return F.linear(input, self.weight) if unembed else super().forward(input)


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(HIDDEN, VOCAB).requires_grad_(False)
        self.down, self.up = (nn.Parameter(torch.randn(s)) for s in ((2, HIDDEN), (VOCAB, 2)))

    def forward(self, hidden):
        return self.linear(hidden) + hidden @ self.down.T @ self.up.transpose(0, 1) * 0.5


def by_layer(model, hidden):
    return model.out(hidden)


def by_embedding(model, hidden):
    return hidden @ model.wte.weight.T


def linear(width=VOCAB, project=by_layer, **options):
    return LM(project, out=nn.Linear(HIDDEN, width), **options)


def tied():
    model = linear()
    model.out.weight = model.wte.weight
    return model


def frozen():
    model = LM(by_embedding)
    model.wte.requires_grad_(False)
    return model


def without_embedding():
    model = linear(1024)
    model.hidden = lambda ids: torch.stack([ids.sin(), ids.cos()] * 2, -1).double()
    del model.wte, model.wpe
    return model


MODELS = {
    "nested": lambda: LM(by_layer, out=nn.Sequential(nn.Tanh(), nn.Linear(HIDDEN, VOCAB))),
    "padded": lambda: linear(128),
    "tied": tied,
    "beside an unused one": lambda: linear(project=by_embedding),
    "beside a value head": lambda: linear(value=nn.Linear(HIDDEN, 1)),
    "with an adapter of bare parameters": lambda: LM(by_layer, out=Adapter()),
    "with no embedding": without_embedding,
    "embedding module": lambda: LM(lambda m, h: m.wte(h, True), wte=TwoWay),
    "matmul": lambda: LM(by_embedding),
    "frozen matmul": frozen,
    "F.linear": lambda: LM(lambda m, h: F.linear(h.to(m.wte.weight.device), m.wte.weight)),
    "cast": lambda: LM(lambda m, h: torch.matmul(h, m.wte.weight.type_as(h).t()) / 2),
    "unpadded": lambda: LM(lambda m, h: h @ m.wte.weight[:VOCAB].T, vocab=128),
    "einsum": lambda: LM(lambda m, h: torch.einsum("btd,vd->btv", h, m.wte.weight)),
    "bare parameter": lambda: LM(lambda m, h: h @ m.w, w=nn.Parameter(torch.randn(HIDDEN, VOCAB))),
    "checkpointed": lambda: linear(project=lambda m, h: checkpoint(m.out, h, use_reentrant=False)),
}


def whole(model, ids):
    return own_loss(model(ids), ids)


def train(make, step=whole, ids=IDS, config=None, steps=3, dtype=torch.float64):
    """Return the model, each step's loss and gradients, the largest tensor, and the report."""
    torch.manual_seed(0)
    model = make().to(dtype)
    report = None if config is None else fixkit.apply(model, {"report": False, **config})
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
    with Meter() as meter:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = step(model, ids)
            loss.backward()
            results.append((loss.detach(), grads(model)))
            optimizer.step()
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    return model, results, meter.largest, report


def compared(make, step=whole, ids=IDS, chunk=CHUNK, mode="fix", **options):
    """Train with and without fixkit. Return the model, the report and the largest tensors."""
    _, expected, full, _ = train(make, step, ids, **options)
    config = {"loss": {"chunk_tokens": chunk}, "mode": mode}
    model, results, largest, report = train(make, step, ids, config, **options)
    assert_close(results, expected, **({"rtol": 0, "atol": 0} if mode == "observe" else {}))
    return model, report, (largest, full)


def hooks(model):
    return [h for m in model.modules() for h in (*m._forward_pre_hooks, *m._forward_hooks)]


@pytest.mark.parametrize("kind", MODELS)
def test_a_head_is_found_and_chunked_from_the_first_step(kind):
    _, report, (largest, full) = compared(MODELS[kind])
    assert largest < full / 2
    assert statuses(report) == {"fixed", *["not_needed"] * ("unused" in kind)}


@pytest.mark.parametrize("kind", ["padded", "embedding module", "matmul"])
def test_observe_finds_it_and_changes_no_bit(kind):
    assert statuses(compared(MODELS[kind], mode="observe")[1]) == {"warning"}


def test_a_projection_outside_the_forward_pass_is_found():
    def step(model, ids):
        return own_loss(by_embedding(model, model.hidden(ids)), ids)

    assert summary(compared(MODELS["matmul"], step)[1]) == [("fixed", "loss.chunk_tokens", "wte")]


@pytest.mark.parametrize("vocab", [8, 16, 32])
def test_a_layer_that_feeds_another_is_no_candidate_at_any_width(vocab):
    model = linear(vocab, vocab=vocab)  # The MLP and the table of positions have 16.
    assert {finding.topic for finding in loss_findings(fixkit.apply(model))} == {"out"}


def test_a_student_is_found_beside_a_teacher_that_declares_its_head():
    model = nn.ModuleDict({"student": linear(), "teacher": linear()})
    model.teacher.get_output_embeddings = lambda: model.teacher.out
    topics = {finding.topic for finding in loss_findings(fixkit.apply(model))}
    assert topics == {"student.out", "teacher.out"}


def test_a_named_head_replaces_the_search():
    model = linear(other=nn.Linear(HIDDEN, VOCAB))
    fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK}})
    fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK, "head": "other"}})
    assert len(hooks(model)) == len(hooks(model.other)) == 1


@pytest.mark.parametrize("kind", ["padded", "embedding module", "matmul"])
def test_applying_again_changes_nothing_and_turning_off_undoes_it(kind):
    model, report, _ = compared(MODELS[kind])
    before = summary(report)
    fixkit.apply(model)
    assert summary(report) == before
    model(IDS)
    fixkit.apply(model, {"loss": False})
    assert not hooks(model)
    assert type(model.wte.weight) is nn.Parameter


def test_a_watched_weight_copies_pickles_and_goes_to_the_loss_functions():
    model = LM(by_embedding)
    fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK}})
    for clone in (copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))):
        model.hidden(IDS)
        weight = clone(model).wte.weight
        assert (type(weight), vars(weight)) == (nn.Parameter, {})
    hidden = model.hidden(IDS)
    assert_close(fixkit.linear_cross_entropy(hidden, model.wte.weight, IDS), whole(model, IDS))


@pytest.mark.parametrize("part", ["the projection", "the MLP", "forward", "the model"])
def test_a_watched_weight_does_not_break_a_full_graph(part):
    model = LM(by_embedding)
    expected = copy.deepcopy(model)
    report = fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK}})
    options = {"backend": "eager", "fullgraph": True}
    if part == "the model":
        model.compile(**options)
    elif part == "the MLP":
        model.mlp = torch.compile(model.mlp, **options)
    elif part == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        model.project = torch.compile(by_embedding, **options)
    for one in (expected, model) * 12:  # More steps than dynamo would recompile for.
        whole(one, IDS).backward()
    for name in ("wte", "wpe", "mlp"):
        assert_close(grads(getattr(model, name)), grads(getattr(expected, name)))
    assert statuses(report) <= ({"fixed"} if part == "the MLP" else {"fixed", "not_needed"})


@pytest.mark.parametrize("kind", ["tied", "embedding module"])
def test_a_compiled_model_is_chunked(kind):
    model = MODELS[kind]()
    expected = copy.deepcopy(model)
    report = fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK}})
    for one in (expected, torch.compile(model, backend="aot_eager")):
        whole(one, IDS).backward()
    assert_close(grads(model), grads(expected))
    assert statuses(report) == {"fixed"}


def summed(cut, project=by_layer, size=4):
    def step(model, ids):
        pairs = zip(cut(model.hidden(ids), size), ids.split(size, 1), strict=True)
        return sum(own_loss(project(model, hidden), labels) for hidden, labels in pairs)

    return step


def split(hidden, size):
    return hidden.split(size, 1)


def indexed(hidden, size):
    return [hidden[:, start : start + size] for start in range(0, hidden.shape[1], size)]


def copied(hidden, size):
    return [part.contiguous() for part in split(hidden, size)]


def joined(model, ids):
    return own_loss(torch.cat([model.out(h) for h in model.hidden(ids).split(7, 1)], 1), ids)


SLICED = {
    "split": (linear, summed(split)),
    "indexed": (linear, summed(indexed)),
    "copied": (linear, summed(copied)),
    "joined, with a short last one": (linear, joined),
    "by the embedding": (MODELS["matmul"], summed(split, by_embedding)),
}


@pytest.mark.parametrize("kind", SLICED)
def test_a_head_that_is_called_on_slices_is_chunked(kind):
    _, report, _ = compared(*SLICED[kind], chunk=14)
    (row,) = loss_findings(report)
    assert (row.status, row.saved_bytes) == ("fixed", IDS.numel() * VOCAB * 8)


def test_small_steps_do_not_add_up_to_a_large_one():
    def step(model, ids):
        whole(model, ids)  # Validation that forgot no_grad.
        model.kept = whole(model, ids)
        return model.kept

    assert statuses(compared(linear, step, chunk=IDS.numel() + 1)[1]) == {"not_needed"}


def test_checkpointed_slices_are_left_as_they_are():
    def step(model, ids):
        def loss(hidden, labels):
            return own_loss(model.out(hidden), labels)

        pairs = zip(split(model.hidden(ids), 4), split(ids, 4), strict=True)
        return sum(checkpoint(loss, *pair, use_reentrant=False) for pair in pairs)

    assert statuses(compared(linear, step)[1]) == {"not_needed"}


def test_compiled_slices_keep_their_graph_and_get_a_warning():
    model, step = linear(WIDE, vocab=WIDE), summed(split, size=70)
    report = fixkit.apply(model)
    torch.compile(step, backend="eager", fullgraph=True)(model, LONG_IDS[:, :140]).backward()
    assert statuses(report) == {"warning"}


@pytest.mark.parametrize("kind", ["padded", "matmul"])
def test_a_model_can_still_be_traced_and_exported(kind):
    model = MODELS[kind]()
    expected = model(IDS)
    fixkit.apply(model)
    assert_close(torch.jit.trace(model, IDS)(IDS), expected)
    assert_close(torch.export.export(model, (IDS,)).module()(IDS), expected)


def test_a_checkpoint_of_a_watched_weight_holds_ordinary_tensors():
    model = frozen()
    fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK}})
    whole(model, IDS).backward()
    assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}


class Detour(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden * 2)


def quantised():
    model = linear(WIDE, vocab=WIDE)
    model.out.weight.quant_state = None
    return model


NOT_CHUNKED = {
    "an operation": (lambda: linear(WIDE, lambda m, h: m.out(h).flip(-1), vocab=WIDE), whole),
    "its forward": (lambda: LM(by_layer, WIDE, out=Detour(HIDDEN, WIDE)), whole),
    "quantised": (quantised, whole),
    "short slices": (lambda: linear(WIDE, vocab=WIDE), summed(split, size=20)),
    "a checkpointed matmul": (
        lambda: LM(lambda m, h: checkpoint(by_embedding, m, h, use_reentrant=False), WIDE),
        whole,
    ),
}


@pytest.mark.parametrize("why", NOT_CHUNKED)
def test_a_head_that_is_not_chunked_is_a_warning_only_if_it_is_large(why):
    for ids, status in ((LONG_IDS[:, :140], "warning"), (LONG_IDS[:, :20], "not_needed")):
        *_, report = train(*NOT_CHUNKED[why], ids, {}, steps=1, dtype=torch.float32)
        assert statuses(report) == {status}


def pooled(model, ids):
    return F.cross_entropy(model.out(model.hidden(ids).mean(1)), ids[:, 0] % 2)


def images(model, ids):
    return F.cross_entropy(model(ids.double()), ids[:, 0] % 2)


def soft_tokens(model, hidden):
    return model.out(hidden).softmax(-1) @ model.wte.weight


def regression(model, ids):
    return model(ids).square().mean()


HEADLESS = {
    "text classifier": (lambda: linear(2), pooled),
    "many classes": (lambda: nn.Linear(LENGTH, 2000), images),
    "MLP": (lambda: nn.Sequential(nn.Linear(LENGTH, 2000), nn.ReLU(), nn.Linear(2000, 2)), images),
    "soft tokens": (lambda: linear(project=soft_tokens), regression),
    "wide features": (lambda: linear(1024, lambda m, h: F.dropout(m.out(h))), regression),
}


@pytest.mark.parametrize("kind", HEADLESS)
def test_a_model_with_no_head_is_left_alone(kind):
    model, report, _ = compared(*HEADLESS[kind])
    assert statuses(report) == {"not_needed"}
    assert not hooks(model)


def test_a_large_codebook_is_no_head():
    def quantise(model, hidden):
        codes = model.wte.weight
        distances = codes.square().sum(1) + hidden.square().sum(-1, True) - 2 * hidden @ codes.T
        return model.wte(distances.argmin(-1)) - hidden

    ids = LONG_IDS[:, :140]
    *_, report = train(lambda: LM(quantise, WIDE), regression, ids, {}, 1, torch.float32)
    assert statuses(report) == {"not_needed"}


def test_a_wrong_candidate_in_a_checkpointed_function_runs_the_same_way_twice():
    def project(model, hidden):
        return checkpoint(soft_tokens, model, hidden, use_reentrant=False)

    assert statuses(compared(lambda: linear(project=project), regression)[1]) == {"not_needed"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("outputs", [VOCAB, 2], ids=["language model", "classifier"])
@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: nn.Sequential(m)])
def test_it_can_still_be_scripted(outputs, copied):
    model = nn.Sequential(nn.Embedding(VOCAB, HIDDEN), nn.Linear(HIDDEN, outputs))
    expected = model(IDS)
    fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK}, "report": False})
    assert b"fixkit" not in pickle.dumps(model)
    assert_close(pickle.loads(pickle.dumps(model))(IDS), expected)
    assert_close(torch.jit.script(copied(model))(IDS), expected)
