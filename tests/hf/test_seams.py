import inspect

import pytest
from transformers import Trainer


@pytest.mark.parametrize(
    ("name", "first_argument"),
    [("_move_model_to_device", "model"), ("_load_from_checkpoint", "resume_from_checkpoint")],
)
def test_the_private_names_in_seams_py_have_not_moved(name, first_argument):
    assert list(inspect.signature(getattr(Trainer, name)).parameters)[1] == first_argument
