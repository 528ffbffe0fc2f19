"""Loss and metrics, adapters, saving and loading, and the models that are left alone."""

import copy
import io
import pickle

import pandas as pd
import pytest
import torch
from ludwig.api import LudwigModel
from ludwig.error import ConfigValidationError
from ludwig.models.llm import LLM
from torch.testing import assert_close

import fixkit
import fixkit_ludwig
from tests.ludwig_plugin import tiny
from tests.ludwig_plugin.tiny import QUIET, ROWS

CHUNKED = {"loss": {"chunk_tokens": 4}, **QUIET}
LORA = {"type": "lora", "r": 4, "dropout": 0.1}
MERGED = {**LORA, "postprocessor": {"merge_adapter_into_base_model": True}}
LEARN = {"epochs": 30, "learning_rate": 0.02, "optimizer": {"type": "adam"}}


def save(model, **options):
    *_, folder = tiny.train(model, skip_save_model=False, **options)
    return f"{folder}/model"


def logits(model):
    with torch.no_grad():
        return model.model.model.eval()(torch.tensor([[5, 6, 7]])).logits.clone()


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"adapter": LORA},
        {"trainer": {"gradient_accumulation_steps": 2, "batch_size": 2}},
        {"adapter": LORA, "trainer": {"enable_gradient_checkpointing": True}},
    ],
    ids=["full", "lora", "accumulating", "recomputing"],
)
def test_loss_metrics_and_weights_are_unchanged_without_full_logits(base, more):
    rows = ROWS.assign(answer=["Blue", "Four", "Cats", "Away"], question=2 * ROWS["question"])
    more = {**more, "trainer": {"epochs": 3, **more.get("trainer", {})}}
    results = []
    for fixes in (None, CHUNKED):
        model, report = tiny.build(tiny.config(base("healthy"), **more), fixes)
        with tiny.metering() as meter:
            stats, *_ = tiny.train(model, rows, validation_set=ROWS.copy())
        results.append(([stats.training, stats.validation], tiny.weights(model), meter.largest))
    (unpatched, before, all_logits), (fixed, after, largest) = results
    assert_close(fixed, unpatched, rtol=1e-5, atol=1e-6)
    assert_close(after, before, rtol=1e-4, atol=1e-6)
    assert all_logits > 2 * largest
    assert not tiny.found(report, "warning")


@pytest.mark.parametrize(("epochs", "every"), [(1, 2), (2, 100)], ids=["dropped", "halved"])
def test_accumulation_that_the_epoch_cuts_short_makes_a_whole_step(base, epochs, every):
    """Ludwig drops it, unless a checkpoint falls there. Then it divides by the full count."""
    rows = pd.concat([ROWS, ROWS[:2]], ignore_index=True)

    def weights(fixes, **trainer):
        settings = tiny.config(base("healthy"), trainer={"epochs": epochs, **trainer})
        model, _ = tiny.build(settings, fixes)
        tiny.train(model, rows)
        return tiny.weights(model)["lm_head.weight"]

    split = {"batch_size": 2, "gradient_accumulation_steps": 2, "steps_per_checkpoint": every}
    right = weights(None)
    assert not torch.allclose(weights(None, **split), right, atol=1e-3)
    assert_close(weights(QUIET, **split), right)


def test_the_health_check_stops_a_model_that_is_not_finite(base, tmp_path):
    weights = tiny.transformers.AutoModelForCausalLM.from_pretrained(base("healthy"))
    weights.lm_head.weight.data[3] = torch.nan
    folder = tiny.save_base(tmp_path / "broken", "healthy")
    weights.save_pretrained(folder)
    model, _ = tiny.build(tiny.config(folder, trainer={"skip_all_evaluation": True}))
    with pytest.raises(fixkit.FixkitError, match=r"lm_head\.weight"):
        save(model)


def test_a_trained_model_answers_and_stops(tmp_path):
    base = tiny.save_base(tmp_path / "base", "gpt2", hidden=32, initializer_range=0.02)
    rows = pd.DataFrame({"question": ["a", "b", "c", "d"], "answer": ["xy", "z", "yz", "w"]})
    answers = []
    for fixes in (None, QUIET):
        model, _ = tiny.build(tiny.config(base, trainer=LEARN), fixes)
        folder = save(model, rows=rows)
        answers.append(tiny.responses(model, rows))
    assert answers[0] != answers[1] == list(rows["answer"])
    assert tiny.responses(fixkit_ludwig.load(folder, QUIET), rows) == answers[1]
    assert model.evaluate(rows.copy())[0]["answer"]["sequence_accuracy"] == 1


@pytest.mark.parametrize("adapter", [None, LORA, MERGED], ids=["full", "lora", "merged"])
def test_what_is_saved_loads_with_the_weights_that_it_had(base, tmp_path, adapter):
    fixes = {"init": {"weights": tiny.save_base(tmp_path / "other", "qwen", seed=1)}, **QUIET}
    more = {"adapter": adapter} if adapter else {}
    model, report = tiny.build(tiny.config(base("qwen"), **more), fixes)
    folder = save(model)
    direct, _ = tiny.build(tiny.config(str(tmp_path / "other"), **more))
    tiny.train(direct)
    assert_close(logits(model), logits(direct))
    assert ("base of the adapter" in tiny.topics(report, "warning")) == (adapter is not None)

    loaded = fixkit_ludwig.load(folder, fixes)
    for one in (model, loaded):
        fixkit.apply(one)  # It must not read init.weights over what was trained.
        assert_close(logits(one), logits(direct))
    assert tiny.responses(loaded) == tiny.responses(model)


@pytest.mark.parametrize("bias", ["none", "all"])
def test_a_loaded_adapter_trains_on_from_its_weights(tmp_path, bias):
    base = tiny.save_base(tmp_path / "base", "healthy", attention_bias=True)
    adapter = {**LORA, "dropout": 0.0, "bias_type": bias}
    twice, _ = tiny.build(tiny.config(base, adapter=adapter, trainer={"epochs": 2}))
    tiny.train(twice)
    once, _ = tiny.build(tiny.config(base, adapter=adapter))
    folder = save(once)

    as_unpatched = fixkit_ludwig.load(folder, QUIET)
    fixkit.apply(as_unpatched, {"init": False, **QUIET})
    tiny.train(as_unpatched)
    assert not torch.allclose(logits(as_unpatched), logits(twice), atol=1e-3)

    loaded = fixkit_ludwig.load(folder, QUIET)
    for model in (loaded, once):
        folder = save(model)
        assert_close(tiny.weights(model), tiny.weights(twice))
        assert_close(logits(fixkit_ludwig.load(folder, QUIET)), logits(twice))
    assert "second adapter" in tiny.topics(fixkit.apply(loaded), "fixed", "init")


def test_a_merged_adapter_that_is_trained_further_is_named(base):
    model, report = tiny.build(tiny.config(base("healthy"), adapter=MERGED))
    tiny.train(model)
    if tiny.IS_OLD:  # It adds a second adapter, and so can train.
        tiny.train(model)
        assert "merged adapter" in tiny.topics(report, "warning", "init")
    else:
        with pytest.raises(fixkit.FixkitError, match="adapter is merged"):
            tiny.train(model)


@pytest.mark.skipif(tiny.IS_OLD, reason="It has no named adapters.")
def test_named_adapters_load_and_train_on(base):
    model, _ = tiny.build(
        tiny.config(base("healthy"), adapters={"adapters": {"a": LORA, "b": LORA}})
    )
    loaded = fixkit_ludwig.load(save(model), QUIET)
    assert_close(logits(loaded), logits(model))
    for one in (model, loaded):
        tiny.train(one)
    assert_close(tiny.weights(loaded), tiny.weights(model))


def test_unpatched_ludwig_can_load_only_on_the_old_line(base):
    model, _ = tiny.build(tiny.config(base("healthy")))
    folder = save(model)
    if tiny.IS_OLD:
        assert_close(logits(LudwigModel.load(folder)), logits(model))
    else:
        with pytest.raises(ConfigValidationError, match="None is not of type 'object'"):
            LudwigModel.load(folder)
    report = fixkit.apply(fixkit_ludwig.load(folder, QUIET))
    assert ("null adapters" in tiny.topics(report, "fixed", "init")) != tiny.IS_OLD


def test_a_folder_that_is_no_model_is_named(tmp_path):
    with pytest.raises(fixkit.FixkitError, match="not a saved Ludwig model"):
        fixkit_ludwig.load(tmp_path)


def test_a_new_pad_token_gets_an_embedding_and_survives_loading(base):
    fixes = {"tokenizer": {"add_pad_token": True}, **QUIET}
    model, _ = tiny.build(tiny.config(base("gpt2"), adapter=LORA), fixes)
    with tiny.recording() as seen:
        folder = save(model)
    assert seen.batches[0]["input_ids"][1, 0] == len(tiny.tokenizer("gpt2"))
    assert_close(logits(fixkit_ludwig.load(folder, fixes)), logits(model))


@pytest.mark.parametrize("output", ["text", "category"])
def test_a_model_that_is_never_trained_gets_whole_prompts(base, output):
    settings = {**tiny.config(base("qwen"), tiny.CHAT), "trainer": {"type": "none"}}
    if output == "category":
        labels = list(ROWS["answer"])
        match = {label: {"type": "contains", "value": label} for label in labels}
        settings["output_features"][0] |= {
            "type": "category",
            "preprocessing": {"fallback_label": "Up"},
            "decoder": {"type": "category_extractor", "match": match},
        }
    model, _ = tiny.build(settings)
    tiny.train(model)
    with tiny.recording() as seen:
        model.predict(ROWS.copy())
    assert tiny.tokenizer("qwen").decode(seen.prompts[0]) == tiny.CHAT.format(question="Sky?")


def test_online_training_takes_the_same_steps(base):
    online, report = tiny.build(tiny.config(base("falcon")))
    online.train_online(ROWS.copy())
    online.train_online(ROWS.copy())
    usual, _ = tiny.build(tiny.config(base("falcon"), trainer={"epochs": 2}))
    tiny.train(usual)
    assert_close(tiny.weights(online), tiny.weights(usual))
    assert "health" in tiny.settings_of(report, "not_needed", "health")  # The check has passed.


def test_an_unpatched_model_beside_a_fixed_one_stays_unpatched(base):
    settings = tiny.config(base("falcon"))
    fixed, _ = tiny.build(settings)
    unpatched = LudwigModel(settings, backend=fixed.backend)
    tiny.responses(fixkit_ludwig.load(save(fixed), QUIET))
    with pytest.raises(TypeError, match="must be Tensor, not bool"):
        tiny.train(unpatched)
    assert type(unpatched) is LudwigModel
    assert type(unpatched.model) is LLM
    assert fixed.callbacks == []


def test_a_copy_keeps_the_fixes_and_a_pickle_holds_nothing_of_them(base):
    model, _ = tiny.build(tiny.config(base("falcon")), CHUNKED)
    tiny.train(model)
    clone = copy.deepcopy(model)
    assert tiny.responses(clone) == tiny.responses(model)
    before = logits(model)
    tiny.train(clone)
    assert torch.equal(logits(model), before)
    assert not torch.equal(logits(clone), before)

    file = io.BytesIO()
    torch.save(model.model, file)
    assert b"fixkit_ludwig" not in file.getvalue()
    assert b"fixkit." not in file.getvalue()
    assert type(pickle.loads(pickle.dumps(model.model))) is LLM


def test_a_model_that_is_no_llm_is_unharmed():
    settings = {
        "input_features": [{"name": "question", "type": "text", "encoder": {"type": "embed"}}],
        "output_features": [{"name": "answer", "type": "category"}],
        "trainer": {"epochs": 2, "batch_size": 2},
        "backend": {"type": "local"},
    }
    states = []
    for fixes in (None, QUIET):
        model, report = tiny.build(settings, fixes)
        tiny.train(model)
        states.append(model.model.state_dict())
    assert_close(*states, rtol=0, atol=0)
    assert type(model) is LudwigModel
    assert {finding.status for finding in report.findings} == {"not_needed"}
