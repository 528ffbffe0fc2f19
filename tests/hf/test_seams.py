import inspect

import pytest
from transformers import Trainer

import fixkit
from fixkit_hf import seams
from tests.hf import tiny


@pytest.mark.parametrize(
    ("name", "first_argument"),
    [
        ("_move_model_to_device", "model"),
        ("_load_from_checkpoint", "resume_from_checkpoint"),
        ("_get_dataloader", "dataset"),
    ],
)
def test_the_private_names_in_seams_py_have_not_moved(name, first_argument):
    assert list(inspect.signature(getattr(Trainer, name)).parameters)[1] == first_argument


@pytest.mark.parametrize("name", seams.SEAMS)
def test_a_name_that_has_moved_is_reported_with_its_fix_and_the_tested_versions(name, monkeypatch):
    trainer = tiny.trainer(tiny.llama())
    monkeypatch.delattr(Trainer, name)
    (warning,) = (f for f in fixkit.apply(trainer).findings if f.status == "warning")
    assert warning.fix == seams.SEAMS[name][0]
    assert name in warning.message
    assert "5.27.1" in warning.message
