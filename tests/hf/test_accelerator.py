"""Hand-written loops, with Accelerator patched as fixkit run patches it."""

import accelerate
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fixkit
from fixkit_hf.accelerator import patch_class
from tests.hf import tiny


@pytest.fixture
def accelerator(tmp_path):
    class Patched(accelerate.Accelerator):
        pass

    patch_class(Patched)
    (tmp_path / "fixkit.yaml").write_text("report: false")
    return Patched(cpu=True)


def test_every_trial_gets_the_weights(accelerator, tmp_path):
    tiny.llama(seed=5).save_pretrained("base")
    (tmp_path / "fixkit.yaml").write_text("init: {weights: base}\nreport: false")
    teacher = accelerator.prepare(tiny.llama(seed=9))
    for trial in range(3):
        model = tiny.llama(seed=trial)
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        assert_close(model.state_dict(), tiny.llama(seed=5).state_dict())
    assert_close(teacher.state_dict(), tiny.llama(seed=9).state_dict())


@pytest.mark.parametrize(
    ("optimizer", "dtype"), [(torch.optim.AdamW, torch.float32), (torch.optim.SGD, torch.float16)]
)
def test_precision_waits_for_the_optimizer(accelerator, optimizer, dtype):
    teacher, model = (accelerator.prepare_model(tiny.llama().half()) for _ in range(2))
    report = fixkit.Session.of(model).report
    assert tiny.statuses(report)["precision"] == {"warning"}
    accelerator.prepare_optimizer(optimizer(model.parameters(), lr=1))
    assert (teacher.dtype, model.dtype) == (torch.float16, dtype)
    assert "warning" not in tiny.statuses(report)["precision"]


def test_a_loader_that_is_prepared_on_its_own_is_guarded(accelerator):
    loader = DataLoader(tiny.rows(ragged=True), 4, collate_fn=transformers.default_data_collator)
    with pytest.raises(ValueError, match="expected sequence"):
        next(iter(loader))
    accelerator.prepare(tiny.llama())
    assert next(iter(accelerator.prepare_data_loader(loader)))["input_ids"].shape == (4, 9)
