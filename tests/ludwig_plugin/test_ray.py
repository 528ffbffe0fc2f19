"""No Ray runs here. The shim ``PicklingBackend`` hands objects over as Ludwig does to Ray."""

import contextlib
import pickle

import torch
from ludwig.api import LudwigModel
from ludwig.backend.base import LocalBackend

import fixkit
from tests.ludwig_plugin import tiny


class PicklingBackend(LocalBackend):
    """The trainer and the predictor get copies of the model and the callbacks, from a pickle."""

    BACKEND_TYPE = "ray"
    provision_preprocessing_workers = contextlib.nullcontext

    def create_trainer(self, **arguments):
        return super().create_trainer(**pickle.loads(pickle.dumps(arguments)))

    def create_predictor(self, model, **arguments):
        return super().create_predictor(pickle.loads(pickle.dumps(model)), **arguments)


def test_the_fixes_are_pickled_with_the_model_and_the_report_warns(base, tmp_path):
    other = tiny.save_base(tmp_path / "other", "qwen", seed=1)
    fixes = {"init": {"weights": other}, "loss": {"chunk_tokens": 8}, **tiny.QUIET}
    trainer = {"batch_size": 1, "gradient_accumulation_steps": 4}
    remote = LudwigModel(tiny.config(base("qwen"), tiny.CHAT, trainer), backend=PicklingBackend())
    report = fixkit.apply(remote, fixes)
    tiny.train(remote)
    local, _ = tiny.build(tiny.config(other, tiny.CHAT))
    tiny.train(local)
    torch.testing.assert_close(tiny.weights(remote), tiny.weights(local))
    assert tiny.responses(remote) == tiny.responses(local)
    assert "Ray" in tiny.topics(report, "warning")
    assert b"fixkit_ludwig" not in pickle.dumps(remote.model)
