"""Hand-written loops, with Accelerator patched as fixkit run patches it."""

import contextlib

import accelerate
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fixkit
from fixkit.testing.samples import FILL
from tests.hf import tiny


def test_every_trial_gets_the_weights(accelerator, tmp_path):
    tiny.llama(seed=5).save_pretrained("base")
    (tmp_path / "fixkit.yaml").write_text("init: {weights: base}\nreport: false")
    teacher = accelerator.prepare(tiny.llama(seed=9))
    for trial in range(3):
        model = tiny.llama(seed=trial)
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        assert_close(model.state_dict(), tiny.llama(seed=5).state_dict())
    assert_close(teacher.state_dict(), tiny.llama(seed=9).state_dict())


def test_a_config_that_was_given_wins_over_the_one_found_for_a_teacher(accelerator):
    teacher, model = accelerator.prepare(tiny.llama(seed=9)), tiny.llama()
    fixkit.apply(model, tiny.CHUNKED)
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    assert fixkit.Session.of(model) is fixkit.Session.of(teacher)
    assert fixkit.Session.of(model).config.loss.chunk_tokens == 8


@pytest.mark.parametrize(
    ("optimizer", "dtype"), [(torch.optim.AdamW, torch.float32), (torch.optim.SGD, torch.float16)]
)
def test_precision_waits_for_the_optimizer(accelerator, optimizer, dtype):
    teacher, model = (accelerator.prepare_model(tiny.llama().half()) for _ in range(2))
    report = fixkit.Session.of(model).report
    assert (teacher.dtype, model.dtype) == (torch.float16, torch.float16)
    accelerator.prepare_optimizer(optimizer(model.parameters(), lr=1))
    assert (teacher.dtype, model.dtype) == (torch.float16, dtype)
    assert "warning" not in tiny.statuses(report)["precision"]


def test_a_loader_that_is_prepared_on_its_own_is_guarded(accelerator):
    loader = DataLoader(tiny.rows(ragged=True), 4, collate_fn=transformers.default_data_collator)
    with pytest.raises(ValueError, match="expected sequence"):
        next(iter(loader))
    model = tiny.llama()
    fixkit.apply(model, {"collate": {"fill": FILL}})
    accelerator.prepare(model)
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
    unpatched = accumulating_loop(accelerate.Accelerator(cpu=True), 2, 4).state_dict()
    assert not torch.allclose(unpatched["lm_head.weight"], right["lm_head.weight"], atol=1e-3)
    assert_close(accumulating_loop(accelerator, 2, 4).state_dict(), right)


def test_accumulation_by_hand_is_left_alone_with_a_warning(accelerator):
    unpatched = accumulating_loop(accelerate.Accelerator(cpu=True), 2, 2, context=False)
    fixed = accumulating_loop(accelerator, 2, 2, context=False)
    assert_close(fixed.state_dict(), unpatched.state_dict(), rtol=0, atol=0)
    assert tiny.warned_of(fixkit.Session.of(fixed).report) == {tiny.UNWEIGHTED}


def test_an_optimizer_that_is_never_prepared_is_named(accelerator):
    model = accelerator.prepare(tiny.llama())
    accelerator.backward(model(**transformers.default_data_collator(tiny.rows(2))).loss)
    report = fixkit.Session.of(model).report
    assert {(f.fix, f.status) for f in report.findings if f.topic == "no optimizer"} >= {
        ("health", "not_needed")
    }
    assert not tiny.warned_of(report)
