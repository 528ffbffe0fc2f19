"""A CSV file with blank cells, and with words that pandas reads as missing."""

from pathlib import Path

import pytest

from tests.ludwig_plugin import tiny
from tests.ludwig_plugin.tiny import QUIET

CSV = "question,extra,answer\ngreet,,hi\nadd,N/A,two\nallergies,chart,None\nfax,card,N/A\nwave,x,\n"
KEEP = "collate.keep_na_words"


@pytest.fixture
def stored(base):
    def stored(fixes, text=CSV):
        Path("rows.csv").write_text(text + "".join(f"q{n},x,a\n" for n in range(3)))
        model, report = tiny.build(tiny.config(base("healthy"), "{question}|{extra}"), fixes)
        data, *_ = model.preprocess(training_set="rows.csv", skip_save_processed_input=True)
        features = (model.config_obj.input_features[0], model.config_obj.output_features[0])
        words = tiny.tokenizer("healthy")
        prompts, answers = (
            words.batch_decode(data.get(feature.proc_column).tolist(), skip_special_tokens=True)
            for feature in features
        )
        # Ludwig needs three rows, so three are added.
        return {p: a for p, a in zip(prompts, answers, strict=True) if p[0] != "q"}, report

    return stored


def test_a_prompt_gets_its_cells_as_they_are_written(stored):
    assert stored(None)[0] == {"greet|nan": "hi", "add|nan": "two"}
    rows, report = stored(QUIET)
    assert rows == {"greet|": "hi", "add|N/A": "two"}
    assert tiny.settings_of(report, "warning") == {KEEP}


def test_the_key_keeps_answers_that_look_missing(stored):
    rows, report = stored({"collate": {"keep_na_words": True}, **QUIET})
    assert (rows["allergies|chart"], rows["fax|card"], len(rows)) == ("None", "N/A", 4)
    assert not tiny.found(report, "warning")
    rows, report = stored({"collate": {"keep_na_words": False}, **QUIET})
    assert len(rows) == 2
    assert not tiny.found(report, "warning")


@pytest.mark.parametrize("mode", ["exact", "observe"])
def test_the_other_modes_only_warn(stored, mode):
    rows, report = stored({"mode": mode, **QUIET})
    assert rows == stored(None)[0]
    assert {"blank in prompt", "missing word in prompt"} <= tiny.topics(report, "warning")


def test_blanks_that_no_prompt_shows_get_no_finding(stored):
    rows, report = stored(QUIET, "question,extra,answer,note\na,b,c,\nd,e,f,None\n")
    assert rows == {"a|b": "c", "d|e": "f"}
    assert not tiny.found(report, "warning", "collate") + tiny.found(report, "fixed", "collate")
