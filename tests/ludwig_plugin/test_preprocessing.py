"""The preprocessing cache is reused until a change makes it stale."""

from pathlib import Path

import pytest

from tests.ludwig_plugin import tiny
from tests.ludwig_plugin.tiny import QUIET, ROWS


@pytest.fixture
def settings(tmp_path):
    for name in ("training.csv", "validation.csv"):
        ROWS.assign(other="Hello").to_csv(tmp_path / name, index=False)
    return tiny.config(tiny.save_base(tmp_path / "base", "healthy"))


def stored(settings, fixes):
    """Return the prompts of the training and of the validation set, as they are stored."""
    model, _ = tiny.build(settings, fixes)
    files = {f"{name}_set": str(Path.cwd() / f"{name}.csv") for name in ("training", "validation")}
    training, validation, *_ = model.preprocess(**files, skip_save_processed_input=False)
    column = model.config_obj.input_features[0].proc_column
    # Ludwig 0.10 shuffles the samples that it reads from its cache.
    return [sorted(map(list, data.get(column))) for data in (training, validation)]


def change_pad(settings):
    words = tiny.tokenizer("healthy")
    words.pad_token = "</s>"
    words.save_pretrained(settings["base_model"])


def change_vocabulary(settings):
    words = tiny.tokenizer("healthy")
    words.add_tokens(["Sky"])
    words.save_pretrained(settings["base_model"])


def change_column(settings):
    settings["input_features"][0]["column"] = "other"


def change_validation_file(settings):
    ROWS.assign(question="Which way is it?").to_csv("validation.csv", index=False)


@pytest.mark.parametrize(
    "change", [change_pad, change_vocabulary, change_column, change_validation_file]
)
@pytest.mark.parametrize("fixes", [None, QUIET], ids=["unpatched", "fixkit"])
def test_a_stale_cache_is_reused_only_by_unpatched_ludwig(settings, change, fixes):
    before = stored(settings, fixes)
    change(settings)
    assert (stored(settings, fixes) == before) == (fixes is None)


def test_a_file_that_moves_to_another_split_is_not_lost(settings):
    stored(settings, QUIET)
    files = {"training_set": "training.csv", "test_set": "validation.csv"}
    files = {name: str(Path.cwd() / file) for name, file in files.items()}
    _, validation, test, _ = tiny.build(settings)[0].preprocess(**files)
    assert validation is None
    assert len(test) == len(ROWS)


def test_the_cache_is_reused_until_fixkit_comes_or_goes(settings):
    def written(fixes):
        stored(settings, fixes)
        return Path("training.meta.json").stat().st_mtime_ns

    times = [written(fixes) for fixes in (None, QUIET, QUIET, {"collate": False, **QUIET}, None)]
    assert times[0] < times[1] == times[2] < times[3] < times[4]
