"""The fixkit section of Ludwig's config, and the example through ``fixkit run``."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from ludwig.api import LudwigModel

import fixkit
from tests.ludwig_plugin import tiny
from tests.processes import FIXKIT, ROOT, run

ENV = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def test_the_section_wins_over_a_found_file_and_loses_to_an_argument(base):
    Path("fixkit.yaml").write_text("loss: {chunk_tokens: 3}")
    settings = tiny.config(base("healthy"), fixkit={"loss": {"chunk_tokens": 5}})
    for given, chunk, unused in (
        (None, 5, {"unused file"}),
        ({"loss": {"chunk_tokens": 7}}, 7, {"unused section"}),
        ("fixkit.yaml", 3, {"unused section"}),  # Given, though it would be found too.
        ({"loss": {"chunk_tokens": 5}}, 5, set()),
    ):
        model = LudwigModel(settings)
        report = fixkit.apply(model, given)
        assert fixkit.apply(model) is report
        assert fixkit.Session.of(model).config.loss.chunk_tokens == chunk
        assert fixkit.Session.of(model).config_given
        assert tiny.topics(report, "warning", "config") == unused


def test_a_typo_in_the_section_is_named(base):
    model = LudwigModel(tiny.config(base("healthy"), fixkit={"los": False}))
    with pytest.raises(fixkit.ConfigError, match=r"fixkit section of Ludwig's config(.|\n)*los"):
        fixkit.apply(model)
    assert type(model) is LudwigModel


def test_a_tokenizer_that_ludwig_would_not_use_is_refused(base):
    with pytest.raises(fixkit.FixkitError, match="loads the tokenizer from base_model"):
        fixkit.apply(LudwigModel(tiny.config(base("qwen"))), tokenizer=tiny.tokenizer("qwen"))


def test_the_module_inside_is_refused(base):
    model, _ = tiny.build({**tiny.config(base("qwen")), "trainer": {"type": "none"}}, None)
    with pytest.raises(fixkit.FixkitError, match="Pass the LudwigModel itself"):
        fixkit.apply(LudwigModel.create_model(model.config_obj))


def test_a_model_can_be_fixed_after_unpatched_ludwig_trained_it(base):
    model, _ = tiny.build(tiny.config(base("healthy"), "Q<s>{question}"), None)
    tiny.train(model)
    before = tiny.weights(model)["lm_head.weight"]
    fixkit.apply(model, {"init": {"weights": base("healthy")}, **tiny.QUIET})
    with tiny.recording() as seen:
        tiny.responses(model)
    assert tiny.tokenizer("healthy").decode(seen.prompts[0]) == "Q<s>Sky?"
    assert tiny.weights(model)["lm_head.weight"].equal(before)


@pytest.mark.slow
def test_the_example_trains_and_a_new_process_predicts_evaluates_and_experiments(tmp_path):
    words = tiny.tokenizer("qwen")
    words.pad_token = words.eos_token  # As in the example's own model.
    settings = yaml.safe_load((ROOT / "examples/ludwig_chat.yaml").read_text())
    settings["base_model"] = tiny.save_base(
        tmp_path / "base", "qwen", words, max_position_embeddings=256
    )
    settings["trainer"] |= {"epochs": 2, "should_shuffle": False}
    settings["generation"]["max_new_tokens"] = 2
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    rows = pd.read_csv(ROOT / "examples/ludwig_chat.csv")
    rows.to_csv("rows.csv", index=False)

    train = [Path(sys.executable).with_name("ludwig"), "train", "--config", "config.yaml"]
    result = run(*FIXKIT, "run", *train, "--dataset", "rows.csv", env=ENV)
    assert "fixkit report" in result.stderr
    findings = json.loads(Path("results/fixkit.json").read_text())["findings"]
    assert ("fixed", "pad token in prompt") in {(f["status"], f["topic"]) for f in findings}
    assert {"init", "tokenizer", "precision", "loss", "collate"} <= {f["fix"] for f in findings}
    stats = json.loads(Path("results/experiment_run/training_statistics.json").read_text())
    first, last = stats["validation"]["command"]["loss"]
    assert last < first

    script = Path(__file__).with_name("unchanged_script.py")
    run(*FIXKIT, "run", sys.executable, script, env=ENV)
    seen = json.loads(Path("seen.json").read_text())
    prompts = [settings["prompt"]["template"].format(request=text) for text in rows["request"]]
    for name, wanted in (("predict", prompts), ("evaluate", prompts), ("experiment", prompts[-6:])):
        assert words.batch_decode(seen[name]["prompts"]) == wanted
    responses = dict(zip(prompts, rows["command"] + "<|im_end|>", strict=True))
    for name in ("experiment", "script"):
        assert len(seen[name]["rows"]) == settings["trainer"]["batch_size"]
        for ids, labels in seen[name]["rows"]:  # In any order: Ludwig 0.10 shuffles its cache.
            start = labels.count(-100)
            assert labels[start:] == ids[start:]
            assert words.decode(ids[start:]) == responses[words.decode(ids[:start])]
