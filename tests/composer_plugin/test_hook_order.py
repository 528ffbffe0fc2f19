"""The order of the hooks' first calls, on the paths that the conformance suite does not take."""

from pathlib import Path

import pytest
import torch
from composer import Trainer
from composer.models import HuggingFaceModel

from fixkit.stages import STAGES
from fixkit.testing import samples
from fixkit.testing.checks.hooks import ORDER, recording
from fixkit_composer import FixKit, constructors
from tests.composer_plugin import scenarios
from tests.composer_plugin.driver import loader, trainer_for, wrap

WITHOUT_STEPS = ORDER[: ORDER.index("fixkit_watch_steps")]


@pytest.fixture
def recorder(monkeypatch):
    return recording(monkeypatch)


@pytest.fixture(params=["on", "off"])
def config(request):
    """Every built-in fix on, or every one off."""
    return {"report": False, **dict.fromkeys(STAGES, request.param == "on")}


@pytest.fixture
def patched_classes(monkeypatch):
    """As under ``fixkit run``, until the test ends."""
    for cls in (Trainer, HuggingFaceModel):
        monkeypatch.setattr(cls, "__init__", cls.__init__)
    constructors.patch_classes()


def fit(trainer):
    trainer.fit(train_dataloader=loader(), duration="1ba")


def with_added_token():
    tokenizer = samples.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<user>"]})
    return tokenizer


@pytest.mark.parametrize("late", [False, True], ids=["listed", "added later"])
@pytest.mark.parametrize("first", ["fit", "eval", "predict"])
def test_whichever_method_comes_first(recorder, config, late, first):
    trainer = trainer_for(wrap(samples.llama()), None if late else config)
    if late:
        trainer.state.algorithms.append(FixKit(**config))
    if first != "fit":
        getattr(trainer, first)(loader(), subset_num_batches=1)
        assert recorder.first_calls == WITHOUT_STEPS
    fit(trainer)
    assert recorder.first_calls == ORDER


@pytest.mark.parametrize("version", [1, 2])
def test_under_fsdp(recorder, config, version):
    """Shim: ``cuda_is_the_cpu``, on one rank."""
    model = scenarios.in_units(samples.llama())
    if config["init"]:
        model, config["init"] = scenarios.on_meta(), {"weights": model.state_dict()}
    try:
        fit(scenarios.sharded(model, version, config))
    finally:
        torch.distributed.destroy_process_group()
    assert recorder.first_calls == ORDER


def test_when_added_tokens_are_fixed_in_the_constructor(recorder, patched_classes):
    model = wrap(samples.llama(), with_added_token())
    assert recorder.first_calls == ORDER[:3]
    fit(trainer_for(model))
    assert recorder.first_calls == ORDER


def test_with_nothing_to_load_the_init_fix_waits_for_the_trainer(recorder, patched_classes):
    with pytest.raises(ValueError, match="greater than the number of tokens"):  # Composer's own.
        wrap(scenarios.on_meta(), with_added_token())
    assert recorder.first_calls == ORDER[:3]


def test_when_a_meta_model_is_loaded_in_the_constructor(recorder, patched_classes):
    config = {"report": False, "init": {"weights": samples.llama().state_dict()}}
    fit(trainer_for(wrap(scenarios.on_meta()), config))
    assert recorder.first_calls == ORDER


@pytest.mark.usefixtures("patched_classes")
def test_init_module_starts_at_the_wrapper_when_its_constructor_loads_the_weights():
    source, model = samples.llama(1), samples.llama(2)
    source.save_pretrained("base")
    Path("fixkit.yaml").write_text("init: {weights: base, module: model}\nreport: false")
    HuggingFaceModel(model, with_added_token())
    assert torch.equal(model.lm_head.weight[: samples.VOCAB], source.lm_head.weight)
