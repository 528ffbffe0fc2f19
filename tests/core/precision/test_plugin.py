"""When the hook upcasts, and when it steps aside."""

import pytest
import torch
from torch import distributed, nn
from torch.optim import SGD, AdamW

import fixkit
from fixkit.fixes.precision.plugin import fixkit_set_precision
from tests.core.precision.models import dtypes, tiny

FP16, FP32 = {torch.float16}, {torch.float32}


def call(model, report=None, **facts):
    report = report or fixkit.Report()
    fixkit_set_precision(fixkit.Run(model=model, config=fixkit.Config(), report=report, **facts))
    return [finding.status for finding in report.findings]


@pytest.mark.parametrize(
    ("facts", "status"),
    [
        ({}, "fixed"),
        ({"training": False}, "not_needed"),
        ({"training": True, "scaler": False, "optimizer_class": AdamW}, "fixed"),
        ({"training": True, "scaler": False}, "fixed"),
        ({"training": True, "scaler": False, "optimizer_class": SGD}, "not_needed"),
        ({"training": True, "scaler": True, "optimizer_class": SGD}, "fixed"),
        ({"training": True, "optimizer_class": SGD}, "fixed"),
        ({"training": True, "sharding": "ddp"}, "fixed"),
        ({"sharding": "ddp", "wrapped": True}, "warning"),
        ({"training": True, "sharding": "fsdp"}, "fixed"),
        ({"training": True, "sharding": "fsdp", "wrapped": True}, "warning"),
        ({"training": True, "sharding": "deepspeed"}, "warning"),
    ],
)
def test_the_run_decides(facts, status):
    model, report = tiny(), fixkit.Report()
    assert call(model, report, **facts) == [status]
    assert dtypes(model) == (FP32 if status == "fixed" else FP16)
    first = report.findings
    call(model, report, **facts)
    assert report.findings == first


def test_each_optimizer_decides_for_its_own_parameters():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("adam", "sgd", "teacher")}).half()
    optimizers = [AdamW(model.adam.parameters()), SGD(model.sgd.parameters(), lr=0.1)]
    assert call(model, training=True, scaler=False, optimizers=optimizers) == ["fixed"]
    assert [dtypes(part) for part in model.values()] == [FP32, FP16, FP16]


def test_fp16_parameters_outside_the_model_are_reported():
    model, extra = tiny(), nn.Linear(2, 2).half()
    optimizer = AdamW([*model.parameters(), *extra.parameters()])
    assert call(model, training=True, optimizers=[optimizer]) == ["fixed", "warning"]


@pytest.mark.parametrize(("kind", "status"), [(AdamW, "fixed"), (SGD, "not_needed")])
def test_a_possible_teacher_is_left_until_a_trainer_knows_better(kind, status):
    model, report = tiny().eval(), fixkit.Report()
    assert call(model, report) == ["warning"]
    assert dtypes(model) == FP16
    assert call(model, report, training=True, scaler=False, optimizer_class=kind) == [status]


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_a_module_that_ddp_already_wraps_is_left_however_it_is_reached():
    wrapped = nn.parallel.DistributedDataParallel(tiny())
    for model in (wrapped, wrapped.module):
        (finding,) = fixkit.upcast_trainable(model)
        assert finding.status == "warning"
        assert "DDP" in finding.seen
    assert dtypes(wrapped) == FP16
    assert call(tiny()) == ["fixed"]
