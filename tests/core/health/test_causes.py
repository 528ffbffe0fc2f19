"""Each error is torch's own, from a plain script. It is explained as under ``fixkit run``."""

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fixkit
from fixkit.fixes.health import uncaught
from tests.core.health.loop import IDS, Model
from tests.core.precision.test_bf16_scaler import _as_on_cuda  # noqa: F401

LOGITS = torch.zeros(4, 3, requires_grad=True)


def notes_of(script):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
        script()
    uncaught.explain(caught.value)
    return " ".join(getattr(caught.value, "__notes__", ()))


@pytest.fixture(autouse=True)
def _no_earlier_run(monkeypatch):
    monkeypatch.setattr(fixkit.Session, "_newest_report", None)


@pytest.mark.parametrize(
    ("loss", "labels", "cause"),
    [
        (F.cross_entropy, [1, 2, 3, 1], "Subtract 1 from each label"),
        (F.cross_entropy, [0, 4, -100, 1], "from 0 to 4, and the model has 3 classes"),
        (F.cross_entropy, [0, -1, 2, 1], "give -100 where there is no label"),
        (F.cross_entropy, [0.0, 1.0, 2.0, 1.0], "The labels are float32"),
        (F.cross_entropy, [[0, 1, 0]] * 4, "integers, with one for each class"),
        (F.binary_cross_entropy_with_logits, [[0, 1, 0]] * 4, "labels.float()"),
        (F.binary_cross_entropy_with_logits, [0.0] * 4, "use cross_entropy"),
    ],
)
def test_labels_that_do_not_suit_the_loss(loss, labels, cause):
    assert cause in notes_of(lambda: loss(LOGITS, torch.tensor(labels)))


@pytest.mark.usefixtures("_as_on_cuda")
def test_bf16_weights_under_a_scaler():
    def step(enabled):
        layer, scaler = nn.Linear(2, 1).bfloat16(), torch.amp.GradScaler("cpu", enabled=enabled)
        scaler.scale(layer(torch.ones(2).bfloat16()).sum()).backward()
        scaler.step(torch.optim.SGD(layer.parameters(), 0.1))

    assert "GradScaler(enabled=False)" in notes_of(lambda: step(True))
    step(False)


def test_a_layer_of_another_dtype_is_named():
    model = Model().bfloat16()
    model.head.float()
    assert "head has float32 weights, and its input is bfloat16, like 3 of" in notes_of(model)


@pytest.mark.parametrize(
    ("layer", "given", "cause"),
    [
        (nn.Linear(2, 2), torch.ones(2).double(), "Cast that input with .to(torch.float32)"),
        (nn.Linear(2, 2), torch.ones(1, 5), "in_features=5"),
        (nn.LayerNorm(2), torch.ones(2, device="meta"), "No part of the model is on meta"),
        (nn.Embedding(2, 2), torch.tensor([[]]), "a sample with no tokens"),
        (nn.Embedding(2, 2), torch.ones(2), "got float32 values"),
    ],
)
def test_an_input_that_does_not_suit_a_layer(layer, given, cause):
    assert cause in notes_of(lambda: layer(given))


def test_each_reason_for_a_loss_without_a_gradient():
    def step(model, change=lambda loss: loss):
        change(model()).backward()

    assert "Every parameter of Model" in notes_of(lambda: step(Model().requires_grad_(False)))
    assert "has no graph, though embed.weight" in notes_of(lambda: step(Model(), torch.detach))
    with torch.no_grad():
        assert "Autograd is turned off" in notes_of(lambda: step(Model()))


@pytest.fixture
def _one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def two_ddp_steps(model, **options):
    ddp = nn.parallel.DistributedDataParallel(model, **options)
    for _ in range(2):
        ddp(IDS).backward()


@pytest.mark.usefixtures("_one_rank")
def test_the_parameters_that_ddp_waits_for_are_named():
    model = Model()
    model.embed.requires_grad_(False)
    model.pooler = nn.Linear(2, 2)
    assert "depend on pooler.weight, pooler.bias, and" in notes_of(lambda: two_ddp_steps(model))


@pytest.mark.usefixtures("_one_rank")
def test_reentrant_checkpointing_under_ddp():
    class Checkpointed(Model):
        reentrant = True

        def forward(self, labels):
            return self.loss(checkpoint(self.body, self.embed(IDS), use_reentrant=self.reentrant))

    notes = notes_of(lambda: two_ddp_steps(Checkpointed(), find_unused_parameters=True))
    assert "use_reentrant=False" in notes
    Checkpointed.reentrant = False
    two_ddp_steps(Checkpointed(), find_unused_parameters=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: Model(width=8).state_dict(), "a model of other sizes"),
        (lambda saved: {k: torch.empty(0) for k in saved}, "ZeRO-3"),
        (lambda saved: {**saved, "embed.weight": torch.ones(22, 16)}, "embeddings(22)"),
        (lambda saved: {f"module.{k}": v for k, v in saved.items()}, "prefix 'module.'. Remove"),
        (lambda saved: {"epoch": 1, "model": saved}, "checkpoint['model']"),
    ],
)
def test_weights_that_do_not_fit(change, cause):
    assert cause in notes_of(lambda: Model().load_state_dict(change(Model().state_dict())))


def test_optimizer_state_that_does_not_fit():
    def resume(model, parameters):
        optimizer = torch.optim.Adam(parameters)
        optimizer.load_state_dict(saved.state_dict())
        model().backward()
        optimizer.step()

    first, same, wider = Model(), Model(), Model(width=32)
    saved = torch.optim.Adam(first.parameters())
    first().backward()
    saved.step()
    assert "trains fewer tensors" in notes_of(lambda: resume(same, same.head.parameters()))
    notes = notes_of(lambda: resume(wider, wider.parameters()))
    assert "state for embed.weight has shape (20, 16), and that now has (20, 32)" in notes
    resume(same, same.parameters())


@pytest.mark.parametrize(
    "text",
    [
        "size mismatch",
        "Target 7 is out of bounds.",
        "expected scalar type Long but found Float",
        "Expected all tensors to be on the same device",
        "element 0 of tensors does not require grad",
        "CUDA error: device-side assert triggered",
        "Expected to mark a variable ready only once",
    ],
)
def test_an_errors_text_alone_explains_nothing(text):
    def fail(*_):
        raise RuntimeError(text)

    model = Model()
    model.head.register_forward_hook(fail)
    assert notes_of(model) == ""
