"""When the hook upcasts, and when it skips the model."""

import pytest
import torch
from torch import distributed, nn
from torch.optim import SGD, AdamW

import fixkit
from fixkit.fixes.precision.plugin import fixkit_set_precision
from tests.core.health.loop import outcome
from tests.core.precision.models import dtypes, tiny

FP16, FP32 = {torch.float16}, {torch.float32}
FIXED = ("fixed", "precision", "")
SKIPPED = ("warning", "precision", "left in fp16")
PLAIN_SGD = ("not_needed", "precision", "sgd")


def call(model, report=None, **facts):
    report = report or fixkit.Report()
    fixkit_set_precision(fixkit.Run(model=model, config=fixkit.Config(), report=report, **facts))
    return list(map(outcome, report.findings))


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, FIXED),
        ({"training": False}, ("not_needed", "precision", "not training")),
        ({"training": True, "scaler": False, "optimizer_class": AdamW}, FIXED),
        ({"training": True, "scaler": False}, FIXED),
        ({"training": True, "scaler": False, "optimizer_class": SGD}, PLAIN_SGD),
        ({"training": True, "scaler": True, "optimizer_class": SGD}, FIXED),
        ({"training": True, "optimizer_class": SGD}, FIXED),
        ({"training": True, "sharding": "ddp"}, FIXED),
        ({"sharding": "ddp", "wrapped": True}, SKIPPED),
        ({"training": True, "sharding": "fsdp"}, FIXED),
        ({"training": True, "sharding": "fsdp", "wrapped": True}, SKIPPED),
        ({"training": True, "sharding": "deepspeed"}, ("not_needed", "precision", "deepspeed")),
    ],
)
def test_the_run_decides(facts, expected):
    model, report = tiny(), fixkit.Report()
    assert call(model, report, **facts) == [expected]
    assert dtypes(model) == (FP32 if expected == FIXED else FP16)
    first = report.findings
    call(model, report, **facts)
    assert report.findings == first


def test_each_optimizer_decides_for_its_own_parameters():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("adam", "sgd", "teacher")}).half()
    optimizers = [AdamW(model.adam.parameters()), SGD(model.sgd.parameters(), lr=0.1)]
    assert call(model, training=True, scaler=False, optimizers=optimizers) == [FIXED]
    assert [dtypes(part) for part in model.values()] == [FP32, FP16, FP16]


def test_fp16_parameters_outside_the_model_are_reported():
    model, extra = tiny(), nn.Linear(2, 2).half()
    optimizer = AdamW([*model.parameters(), *extra.parameters()])
    outside = ("warning", "precision", "outside")
    assert call(model, training=True, optimizers=[optimizer]) == [FIXED, outside]


@pytest.mark.parametrize(("kind", "expected"), [(AdamW, FIXED), (SGD, PLAIN_SGD)])
def test_a_possible_teacher_is_skipped_until_a_trainer_knows_better(kind, expected):
    model, report = tiny().eval(), fixkit.Report()
    assert call(model, report) == [SKIPPED]
    assert dtypes(model) == FP16
    assert call(model, report, training=True, scaler=False, optimizer_class=kind) == [expected]


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_a_module_that_ddp_already_wraps_is_skipped_however_it_is_reached():
    wrapped = nn.parallel.DistributedDataParallel(tiny())
    for model in (wrapped, wrapped.module):
        (finding,) = fixkit.upcast_trainable(model)
        assert outcome(finding) == SKIPPED
        assert "DDP" in finding.seen
    assert dtypes(wrapped) == FP16
    assert call(tiny()) == [FIXED]
