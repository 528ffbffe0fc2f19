"""Hand-written loops, with Accelerator patched as fixkit run patches it."""

import contextlib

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


def accumulating_loop(accelerator, size, count, context=True):
    accelerator.gradient_accumulation_steps = count if context else 1
    model = tiny.llama()
    loader = DataLoader(tiny.rows(20), size, collate_fn=transformers.default_data_collator)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for index, batch in enumerate(loader, 1):
        with accelerator.accumulate(model) if context else contextlib.nullcontext():
            accelerator.backward(model(**batch).loss)
            if context or index % count == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model


def test_accumulate_gives_the_update_of_one_batch(accelerator):
    right = accumulating_loop(accelerate.Accelerator(cpu=True), 8, 1).state_dict()
    stock = accumulating_loop(accelerate.Accelerator(cpu=True), 2, 4).state_dict()
    assert not torch.allclose(stock["lm_head.weight"], right["lm_head.weight"], atol=1e-3)
    assert_close(accumulating_loop(accelerator, 2, 4).state_dict(), right)


def test_accumulation_by_hand_is_left_alone_with_a_warning(accelerator):
    stock = accumulating_loop(accelerate.Accelerator(cpu=True), 2, 2, context=False)
    fixed = accumulating_loop(accelerator, 2, 2, context=False)
    assert_close(fixed.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert "the script runs them itself" in str(fixkit.Session.of(fixed).report)


def test_an_optimizer_that_is_never_prepared_is_named(accelerator):
    model = accelerator.prepare(tiny.llama())
    accelerator.backward(model(**transformers.default_data_collator(tiny.rows(2))).loss)
    report = fixkit.Session.of(model).report
    assert tiny.statuses(report)["health"] == {"warning"}
    assert "No optimizer of the model went through accelerator.prepare" in str(report)
