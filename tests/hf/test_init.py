"""The init fix on transformers models, compared with from_pretrained."""

import json
import shutil
from pathlib import Path

import accelerate
import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from fixkit import FixkitError, load_weights
from fixkit.testing import samples
from tests.core.init.conftest import launch  # noqa: F401
from tests.core.init.models import OVERWRITE, rows, run_init

IDS = torch.tensor([[3, 9, 4, 17, 25, 6]])
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}
WAYS = pytest.mark.parametrize("way", ["meta", "to_empty", "init_empty_weights"])


def build(config, way, auto=AutoModelForCausalLM):
    with accelerate.init_empty_weights() if way == "init_empty_weights" else torch.device("meta"):
        model = auto.from_config(config, torch_dtype=torch.float32).eval()
    return model.to_empty(device="cpu") if way == "to_empty" else model


def saved(kind="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | {"tie_word_embeddings": True} | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained("saved", max_shard_size="8KB")
    return AutoModelForCausalLM.from_pretrained("saved")


def assert_same(model, reference):
    inputs = {"decoder_input_ids": IDS} if reference.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert torch.equal(model(IDS, **inputs).logits, reference(IDS, **inputs).logits)
    assert len(list(model.parameters())) == len(list(reference.parameters()))


def test_to_empty_and_a_strict_load_are_wrong_and_reported():
    reference = saved()
    model = build(reference.config, "to_empty")
    model.model.rotary_emb.inv_freq.zero_()  # One of the things that undefined memory holds.
    model.load_state_dict(reference.state_dict())
    assert not torch.equal(model(IDS).logits, reference(IDS).logits)
    (tie_setting, tie), (buffer_setting, buffer) = rows(run_init(model), "warning")
    assert tie_setting == buffer_setting == "init.repair"
    assert tie == "tie copied: model.embed_tokens.weight = lm_head.weight"
    assert buffer.startswith("buffers differ: model.rotary_emb.inv_freq")


@WAYS
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3_text", "gpt_neox", "opt"])
def test_shards_equal_from_pretrained(kind, way):
    reference = saved(kind)
    model = build(reference.config, way)
    assert not rows(load_weights(model, "saved"), "warning")
    assert_same(model, reference)
    held = [value for module in model.modules() for value in vars(module).values()]
    assert not any(value.is_meta for value in held if isinstance(value, torch.Tensor))
    assert [finding.status for finding in run_init(reference)] == ["not_needed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto", "way"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "to_empty"),
        ("EleutherAI/pythia-70m", "AutoModelForCausalLM", "meta"),
        ("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM", "init_empty_weights"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "to_empty"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", "to_empty"),
    ],
)
def test_hub_models_equal_from_pretrained(name, auto, way):
    auto = getattr(transformers, auto)
    reference = auto.from_pretrained(name, torch_dtype=torch.float32)
    model = build(AutoConfig.from_pretrained(name), way, auto)
    findings = load_weights(model, name)
    assert_same(model, reference)
    assert "bert" in name or not rows(findings, "warning")


def test_a_new_head_gets_the_models_initialiser():
    reference = saved(initializer_range=1e-3)
    model = build(reference.config, "meta", AutoModelForSequenceClassification)
    with pytest.raises(FixkitError, match=r"score\.weight"):
        load_weights(model, "saved")
    load_weights(model, "saved", initialize=["score.*"])
    assert 0 < model.score.weight.abs().max() < 1e-2
    assert torch.equal(model.model(IDS)[0], reference.model(IDS)[0])


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.filterwarnings("ignore:.*(tie|tied)")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"target_modules": ["embed_tokens", "lm_head"]}, {"modules_to_save": ["lm_head"]}],
)
def test_a_base_checkpoint_goes_under_lora(tied, options):
    reference = saved(tie_word_embeddings=tied)
    model = adapted(AutoModelForCausalLM.from_config(reference.config), **options)
    findings = load_weights(model, "saved")
    assert {finding.status for finding in findings} == {"fixed"}
    expected = adapted(reference, **options)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(expected.parameters()))


def test_a_sweep_of_pretrained_models_is_loaded_and_a_merged_result_is_kept():
    base, config = saved(), {"init": {"weights": Path("tuned")}}
    adapted(base).merge_and_unload().save_pretrained("tuned")
    tuned = AutoModelForCausalLM.from_pretrained("tuned")
    for training in (True, True, False):  # The last is a reference model.
        run_init(model := AutoModelForCausalLM.from_pretrained("saved"), config, training=training)
        assert_same(model, tuned)
    result = adapted(model, target_modules="all-linear").merge_and_unload()
    result.resize_token_embeddings(40)
    result.bfloat16().save_pretrained("result")
    reloaded = AutoModelForCausalLM.from_pretrained("result", torch_dtype=torch.bfloat16)
    assert rows(run_init(reloaded, config, training=True), "warning") == [OVERWRITE]
    torch.testing.assert_close(reloaded.state_dict(), result.state_dict(), rtol=0, atol=0)


def test_a_trained_copy_in_modules_to_save_is_left():
    reference = saved(tie_word_embeddings=False)
    model = adapted(AutoModelForCausalLM.from_config(reference.config), modules_to_save=["lm_head"])
    model.lm_head.modules_to_save["default"].weight.data.fill_(2)
    load_weights(model, "saved")
    assert (model.lm_head.modules_to_save["default"].weight == 2).all()
    assert torch.equal(model.lm_head.original_module.weight, reference.lm_head.weight)


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        ("meta", {}, "adapters have no values"),
        ("cpu", {"use_dora": True}, "use_dora"),
        ("cpu", {"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_adapters_that_need_the_base_weights_are_refused(device, options, cause):
    config = saved().config
    with torch.device(device):
        model = adapted(AutoModelForCausalLM.from_config(config), **options)
    with pytest.raises(FixkitError, match=f"{cause}.*before adding adapters"):
        load_weights(model, "saved")


def test_an_offloaded_model_is_not_taken_for_an_empty_one():
    model = accelerate.cpu_offload(saved(), execution_device=torch.device("cpu"))
    assert model.lm_head.weight.is_meta
    assert [finding.status for finding in run_init(model)] == ["not_needed"]
    with pytest.raises(FixkitError, match="offloaded"):
        load_weights(model, "saved")


@WAYS
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_under_the_launcher(launch, way, assign):  # noqa: F811
    reference = saved()
    launch()
    model = build(reference.config, way)
    model.load_state_dict(reference.state_dict(), assign=assign)
    assert_same(model, reference)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert {finding.status for finding in run_init(wrapped)} == {"fixed"}


@WAYS
def test_loading_only_the_base_model_under_the_launcher(launch, way):  # noqa: F811
    reference = saved()
    launch()
    model = build(reference.config, way)
    model.model.load_state_dict(reference.model.state_dict())
    assert not rows(run_init(model), "warning")
    assert_same(model, reference)


def test_from_pretrained_is_unchanged_under_the_launcher(launch):  # noqa: F811
    reference = saved()
    launch()
    model = AutoModelForCausalLM.from_pretrained("saved")
    assert_same(model, reference)
    assert [finding.status for finding in run_init(model)] == ["not_needed"]


@pytest.mark.parametrize("launched", [False, True])
def test_a_later_init_weights_spares_what_was_loaded(launch, launched):  # noqa: F811
    reference = saved()
    model = build(reference.config, "meta")
    if launched:
        launch()
        model.load_state_dict(reference.state_dict())
        model.to_empty(device="cpu")
    else:
        load_weights(model, "saved")
    model.init_weights()
    assert_same(model, reference)


@pytest.mark.parametrize(
    ("files", "fetched"),
    [
        (["model.safetensors", "pytorch_model.bin", "onnx/model.safetensors"], 1),
        (["model.safetensors.index.json", "a[1].safetensors", "pytorch_model.bin"], 2),
        (["pytorch_model.bin", "training_args.bin"], 1),
    ],
)
def test_only_one_set_of_weights_is_downloaded(files, fetched, monkeypatch):
    weights = torch.nn.Linear(2, 2).state_dict()
    Path("snapshot").mkdir()

    def snapshot_download(repo, revision, allow_patterns, tqdm_class):
        for name in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            path = Path("snapshot", name)
            if name.endswith(".json"):
                path.write_text(json.dumps({"weight_map": dict.fromkeys(weights, files[1])}))
            else:
                (torch.save if name.endswith(".bin") else save_file)(weights, path)
        return "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    load_weights(torch.nn.Linear(2, 2), "nobody/tiny")
    assert {path.name for path in Path("snapshot").iterdir()} == set(files[:fetched])


def test_a_sharded_hub_repository_is_read_from_the_cache(tmp_path, monkeypatch):
    reference = saved()
    repo, commit = tmp_path / "cache" / "models--nobody--tiny", "a" * 40
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    shutil.copytree("saved", repo / "snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    # Older clients read the offline flag when they open a connection pool.
    getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()
    try:
        model = build(reference.config, "meta")
        load_weights(model, "nobody/tiny")
        assert_same(model, reference)
        with pytest.raises(FixkitError, match="the hub gave no weights"):
            load_weights(model, "nobody/absent")
    finally:
        getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()


def test_a_submodule_is_loaded_under_adapters_that_wrap_its_parent():
    source = samples.llama(1)
    parent = torch.nn.ModuleDict({"student": samples.llama(2), "teacher": samples.llama(3)})
    model = peft.get_peft_model(parent, peft.LoraConfig(target_modules=["q_proj"]))
    settings = {"weights": source.state_dict(), "module": "base_model.model.student"}
    assert not rows(run_init(model, {"init": settings}), "warning")
    torch.testing.assert_close(model.unload().student.state_dict(), source.state_dict())
