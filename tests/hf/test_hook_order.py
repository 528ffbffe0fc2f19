"""The order of the hooks, on the paths that the conformance suite does not take."""

import pytest
import torch
import transformers
import yaml
from torch.utils.data import DataLoader

from fixkit.stages import STAGES
from fixkit.testing.checks.hooks import ORDER, recording
from fixkit_hf.trainer import patch_class
from tests.hf import tiny
from tests.hf.test_trainer_failures import OwnOptimizer, on_meta

CONFIGS = {
    "defaults": {},
    "init.weights": {"init": {"weights": "base"}},
    "all off": dict.fromkeys(STAGES, False),
}


@pytest.fixture(params=CONFIGS)
def recorder(request, accelerator, monkeypatch, tmp_path):
    tiny.llama(tie_word_embeddings=True).save_pretrained("base")
    config = {"report": False, **CONFIGS[request.param]}
    (tmp_path / "fixkit.yaml").write_text(yaml.safe_dump(config))
    return recording(monkeypatch)


def half():
    return tiny.llama(tie_word_embeddings=True).half()


def launched(model, cls=transformers.Trainer, **more):
    """Return a trainer whose class is patched as fixkit run patches it."""

    class Patched(cls):
        pass

    patch_class(Patched)
    return tiny.trainer(model, Patched, {"max_steps": 1}, **more)


@pytest.mark.parametrize("cls", [transformers.Trainer, OwnOptimizer])
@pytest.mark.parametrize("first", ["train", "model_init", "evaluate", "loader", "optimizer"])
def test_a_trainer(first, cls, recorder):
    built = {"model": None, "model_init": half} if first == "model_init" else {"model": half()}
    trainer = launched(cls=cls, **built)
    if first == "evaluate":
        trainer.evaluate(tiny.rows(4))
    elif first == "loader":
        trainer.get_train_dataloader()
    elif first == "optimizer":
        trainer.create_optimizer()
    trainer.train()
    assert recorder.first_calls == ORDER


@pytest.mark.parametrize("recorder", ["init.weights"], indirect=True)
def test_a_trainer_with_a_meta_model(recorder):
    launched(on_meta()).train()
    assert recorder.first_calls == ORDER


@pytest.mark.parametrize("order", ["together", "loader first", "after a teacher"])
def test_an_accelerate_loop(order, accelerator, recorder):
    model = half()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(tiny.rows(4), 4, collate_fn=transformers.default_data_collator)
    if order == "together":
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    elif order == "loader first":
        loader, model, optimizer = map(accelerator.prepare, (loader, model, optimizer))
    else:
        _teacher = accelerator.prepare(half().eval())
        recorder.calls.clear()
        model, optimizer, loader = map(accelerator.prepare, (model, optimizer, loader))
    accelerator.backward(model(**next(iter(loader))).loss)
    assert recorder.first_calls == ORDER
