import inspect

import pytest
from transformers import Trainer

import fixkit
from fixkit_hf import private_api
from tests.hf import tiny


@pytest.mark.parametrize(
    ("name", "first_argument"),
    [
        ("_move_model_to_device", "model"),
        ("_load_from_checkpoint", "resume_from_checkpoint"),
        ("_get_dataloader", "dataset"),
    ],
)
def test_the_private_names_have_not_moved(name, first_argument):
    assert list(inspect.signature(getattr(Trainer, name)).parameters)[1] == first_argument


@pytest.mark.parametrize("name", private_api.TRAINER_NAMES)
def test_a_name_that_has_moved_is_reported_with_its_fix_and_the_tested_versions(name, monkeypatch):
    trainer = tiny.trainer(tiny.llama())
    monkeypatch.delattr(trainer if name in vars(trainer) else Trainer, name)
    warnings = [f for f in fixkit.apply(trainer).findings if f.status == "warning"]
    assert [warning.fix for warning in warnings] == private_api.TRAINER_NAMES[name][0]
    assert all(warning.topic == name and "5.27.1" in warning.message for warning in warnings)


def test_none_is_missing_in_a_tested_release():
    assert private_api.missing(tiny.trainer(tiny.llama()), fixkit.load_config()) == []


def test_a_fix_that_is_turned_off_misses_no_name(monkeypatch):
    trainer = tiny.trainer(tiny.llama())
    monkeypatch.delattr(Trainer, "_get_dataloader")
    assert tiny.statuses(fixkit.apply(trainer, {"collate": False})).get("collate") != {"warning"}


def test_it_trains_where_the_columns_are_kept_under_another_name():
    class Renamed(Trainer):
        def _get_collator_with_removed_columns(self, data_collator, description=None):
            return data_collator

    trainer = tiny.trainer(tiny.llama(), Renamed, {"max_steps": 1})
    del trainer._signature_columns
    report = fixkit.apply(trainer, tiny.CHUNKED)
    assert trainer.train().global_step == 1
    assert "warning" in tiny.statuses(report)["collate"]


def test_the_loader_inside_a_prepared_one_is_found_under_any_name():
    prepared = tiny.trainer(tiny.llama()).get_train_dataloader()
    inner = vars(prepared)["renamed"] = vars(prepared).pop("base_dataloader")
    assert private_api.inner_loader(prepared) is inner
