"""Each mode against Ludwig without fixkit."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from ludwig.api import LudwigModel
from ludwig.error import ConfigValidationError
from torch.testing import assert_close

import fixkit
import fixkit_ludwig
from fixkit_ludwig.findings import WOULD
from tests.ludwig_plugin import tiny
from tests.ludwig_plugin.tiny import QUIET, ROWS

TEMPLATE = "Be brief.<|endoftext|>{question} "
LORA = {"type": "lora", "r": 4, "dropout": 0.1, "target_modules": ["c_attn"]}
CHUNKED = {"loss": {"chunk_tokens": 4}, **QUIET}


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    """A base model on which Ludwig works, but cuts the prompts and attends to padding."""
    words = tiny.tokenizer("gpt2")
    words.pad_token = words.eos_token
    return tiny.save_base(tmp_path_factory.mktemp("cut"), "gpt2", words)


def trained(settings, fixes, rows=ROWS):
    model, report = tiny.build(settings, fixes)
    stats, _, folder = tiny.train(model, rows, skip_save_model=False, validation_set=ROWS.copy())
    return model, report, stats, Path(folder, "model")


def prompt_of(model):
    with tiny.recording() as seen:
        tiny.responses(model)
    return tiny.tokenizer("gpt2").decode(seen.prompts[0])


def saved_files(folder):
    """Without what differs between any two runs: times, and the name of a table's cache."""
    files = [*folder.glob("*.json"), *(folder / "model_weights").iterdir()]
    unique = rb'"(checksum|data_\w+_fp)": "[^"]*"'
    return {f.name: re.sub(unique, b"", f.read_bytes()) for f in files if "progress" not in f.name}


@pytest.mark.parametrize("more", [{}, {"adapter": LORA}], ids=["full", "lora"])
def test_the_safe_modes_give_ludwigs_result_and_warn_of_what_fix_changes(cut, more):
    trainer = {"epochs": 2, "batch_size": 2, "gradient_accumulation_steps": 2}
    settings = tiny.config(cut, TEMPLATE, {**trainer, "should_shuffle": True}, **more)
    rows, results = pd.concat([ROWS, ROWS[:2]], ignore_index=True), {}
    for mode in (None, "observe", "exact", "fix"):
        model, report, stats, folder = trained(settings, mode and {"mode": mode, **CHUNKED}, rows)
        results[mode] = {
            "rng": torch.get_rng_state(),
            "weights": tiny.weights(model),
            "stats": [stats.training, stats.validation],
            "files": saved_files(folder),
            "answers": tiny.responses(model),
            "report": report,
        }
    unpatched, observed, exact, fixed = results.values()

    for key in ("rng", "weights", "stats"):
        assert_close(observed[key], unpatched[key], rtol=0, atol=0)
        assert_close(exact[key], unpatched[key], rtol=1e-4, atol=1e-6)
    assert observed["answers"] == exact["answers"] == unpatched["answers"]
    assert json.loads(observed["files"].pop("fixkit.json")) == {"ludwig_prompts": True}
    assert observed["files"] == unpatched["files"]
    assert fixed["files"].keys() == unpatched["files"].keys()
    with pytest.raises(AssertionError):
        assert_close(fixed["weights"], unpatched["weights"], rtol=1e-4, atol=1e-6)

    changes = {f.topic for f in fixed["report"].findings if f.effect == "changed_result"}
    ours = changes & WOULD.keys()
    assert {"pad token in prompt", "unmasked padding", "shifted positions"} <= ours
    assert not tiny.found(observed["report"], "fixed")
    assert "changed_result" not in {f.effect for f in exact["report"].findings}
    for result in (observed, exact):
        assert ours <= tiny.topics(result["report"], "warning")


@pytest.mark.parametrize("mode", ["exact", "observe"])
def test_a_healthy_run_has_no_warning_and_no_file_of_ours(base, mode):
    settings = tiny.config(base("healthy"))
    settings["generation"]["eos_token_id"] = tiny.tokenizer("healthy").eos_token_id
    unpatched, *_, theirs = trained(settings, None)
    model, report, _, folder = trained(settings, {"mode": mode, **QUIET})
    assert_close(tiny.weights(model), tiny.weights(unpatched), rtol=0, atol=0)
    assert saved_files(folder) == saved_files(theirs)
    assert not tiny.found(report, "warning")


def test_the_crash_without_bos_is_rescued_by_exact_and_left_by_observe(base):
    settings = tiny.config(base("falcon"))
    model, report = tiny.build(settings, {"mode": "observe", **QUIET})
    with pytest.raises(TypeError, match="must be Tensor, not bool"):
        tiny.train(model)
    assert "no BOS" in tiny.topics(report, "warning")

    fixed, *_ = trained(settings, QUIET)
    model, report, _, folder = trained(settings, {"mode": "exact", **QUIET})
    assert_close(tiny.weights(model), tiny.weights(fixed), rtol=0, atol=0)
    assert {finding.effect for finding in tiny.found(report, "fixed")} == {"rescued"}
    assert not tiny.found(report, "warning")
    assert tiny.responses(fixkit_ludwig.load(folder, QUIET)) == tiny.responses(fixed)


def test_a_model_predicts_on_the_prompts_that_it_was_trained_on(cut):
    model, _, _, folder = trained(tiny.config(cut, TEMPLATE), {"mode": "exact", **QUIET})
    fixkit.apply(model, QUIET)
    fixkit_ludwig.load(folder, QUIET).save("again")
    loaded = fixkit_ludwig.load("again", QUIET)
    assert prompt_of(model) == prompt_of(loaded) == "Sky? "
    assert "trained on cut prompts" in tiny.topics(fixkit.apply(loaded), "warning")

    tiny.train(loaded)
    loaded.save("again")
    whole = TEMPLATE.format(question="Sky?")
    assert prompt_of(loaded) == prompt_of(fixkit_ludwig.load("again", QUIET)) == whole


def test_the_sections_mode_is_saved_and_the_environment_outranks_it(base, monkeypatch):
    def policy(model):
        return fixkit.apply(model).policy

    section = {"mode": "exact", "strict": True, "report": False}
    settings = tiny.config(base("falcon"), fixkit=section)
    model = LudwigModel(settings)
    assert policy(model) == fixkit.Policy("exact", True)
    tiny.train(model)
    model.save("saved")
    assert policy(fixkit_ludwig.load("saved", QUIET)) == fixkit.Policy("exact", True)
    assert policy(fixkit_ludwig.load("saved", {"mode": "fix"})) == fixkit.Policy("fix", True)

    monkeypatch.setenv("FIXKIT_MODE", "fix")
    model = LudwigModel(settings)
    assert policy(model).mode == "fix"
    assert policy(fixkit_ludwig.load("saved")).mode == "fix"
    tiny.train(model)
    model.save("saved")
    assert json.loads(Path("saved/fixkit.json").read_text()) == {"mode": "exact", "strict": True}


@pytest.mark.skipif(tiny.IS_OLD, reason="It can load what it saves.")
def test_observe_leaves_the_load_that_fails(base):
    *_, folder = trained(tiny.config(base("healthy")), None)
    with pytest.raises(ConfigValidationError, match="None is not of type 'object'"):
        fixkit_ludwig.load(folder, {"mode": "observe", **QUIET})
    report = fixkit.apply(fixkit_ludwig.load(folder, {"mode": "exact", **QUIET}))
    assert "null adapters" in tiny.topics(report, "fixed")


def test_a_model_that_cannot_be_probed_keeps_ludwigs_padding(base, monkeypatch):
    forward = tiny.transformers.LlamaForCausalLM.forward

    def only_in_batches(self, input_ids=None, attention_mask=None, **options):
        assert len(input_ids) > 1
        return forward(self, input_ids, attention_mask, **options)

    monkeypatch.setattr(tiny.transformers.LlamaForCausalLM, "forward", only_in_batches)
    settings = tiny.config(base("healthy"), adapter={"type": "lora", "dropout": 0.5})
    weights = []
    for fixes in (None, QUIET):
        model, report = tiny.build(settings, fixes)
        tiny.train(model)
        weights.append(tiny.weights(model))
    assert_close(*weights)
    assert not tiny.found(report, "fixed", "collate")


def test_fix_leaves_ludwigs_truncation_while_a_label_token_is_left(base):
    limit = {"preprocessing": {"global_max_sequence_length": 30}}
    settings = tiny.config(base("healthy"), "<s><s>" + 10 * "x" + "{question}", **limit)
    rows = ROWS.assign(answer="abcdefghijklmnopqrst")
    weights = []
    for fixes in (None, QUIET):
        model, report = tiny.build(settings, fixes)
        tiny.train(model, rows)
        weights.append(tiny.weights(model))
    assert_close(*weights)
    assert tiny.topics(report, "warning") == {"long response"}
