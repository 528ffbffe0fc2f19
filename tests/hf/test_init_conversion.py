"""Checkpoints that from_pretrained converts, and hub revisions, compared with from_pretrained."""

import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import fixkit
from fixkit import FixkitError, load_weights
from tests.core.init.models import rows, run_init
from tests.hf import tiny
from tests.hf.test_init import SIZES, assert_same, build, saved

EXPERTS = {
    "mixtral": {"num_local_experts": 12},  # Sorted as text, expert 10 would come before expert 2.
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "granitemoe": {"num_local_experts": 4},
}


def mixtral():
    return saved("mixtral", **EXPERTS["mixtral"])


@pytest.mark.parametrize("way", ["meta", "to_empty"])
@pytest.mark.parametrize("kind", EXPERTS)
def test_experts_equal_from_pretrained(kind, way):
    reference = saved(kind, **EXPERTS[kind])
    model = build(reference.config, way)
    assert not rows(load_weights(model, "saved"), "warning")
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert_same(model, reference)


def test_a_multimodal_model_whose_parts_were_renamed():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 8}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, patch_size=4, num_hidden_layers=2),
        text_config=AutoConfig.for_model("llama", **SIZES),
    )
    kind = transformers.LlavaForConditionalGeneration
    reference = kind(config)
    reference.save_pretrained("saved")
    assert load_file("saved/model.safetensors").keys() != reference.state_dict().keys()
    with torch.device("meta"):
        model = kind(config)
    assert not rows(load_weights(model, "saved"), "warning")
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["the model's own", "the hub's, under a prefix"])
def test_experts_from_a_state_dict(layout):
    reference = mixtral()
    weights = reference.state_dict()
    if "hub" in layout:
        reference.save_pretrained("whole")
        weights = load_file("whole/model.safetensors")
    model = build(reference.config, "meta")
    load_weights(model, {f"module.{key}": value for key, value in weights.items()})
    assert_same(model, reference)


def test_experts_in_a_wrapper_beside_a_teacher_and_under_adapters():
    reference = mixtral()
    student = AutoModelForCausalLM.from_config(reference.config)
    student = peft.get_peft_model(student, peft.LoraConfig(target_modules=["q_proj"]))
    model = nn.ModuleDict({"teacher": tiny.llama().requires_grad_(False), "student": student})
    assert not rows(run_init(model, {"init": {"weights": "saved", "module": "student"}}), "warning")
    assert_close(student.unload().state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["experts.3.", "experts.3.w1."])
def test_a_missing_expert_is_refused(lost):
    reference = mixtral()
    reference.save_pretrained("whole")
    weights = load_file("whole/model.safetensors")
    save_file({key: value for key, value in weights.items() if lost not in key}, "part")
    model = build(reference.config, "meta")
    with pytest.raises(FixkitError, match="experts"):
        load_weights(model, "part")
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.fixture
def revisions(tmp_path, monkeypatch):
    """A hub cache with two revisions of one repository, and no connection."""
    repo = tmp_path / "cache" / "models--nobody--tiny"
    (repo / "refs").mkdir(parents=True)
    models = {"main": tiny.llama(1), "step100": tiny.llama(2)}
    for commit, (name, model) in zip(("a" * 40, "b" * 40), models.items(), strict=True):
        (repo / "refs" / name).write_text(commit)
        model.save_pretrained(name, max_shard_size="8KB")
        shutil.move(name, repo / "snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    reset = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)
    reset()  # Older clients read the offline flag when they open a connection pool.
    yield models
    reset()


@pytest.mark.parametrize("revision", [None, "step100", "b" * 40])
def test_a_revision(revisions, revision):
    reference = revisions["step100" if revision else "main"]
    by_config, by_call = (build(reference.config, "meta") for _ in range(2))
    run_init(by_config, {"init": {"weights": "nobody/tiny", "revision": revision}})
    load_weights(by_call, "nobody/tiny", revision=revision)
    for model in (by_config, by_call):
        assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_an_unknown_revision_is_named(revisions):
    with pytest.raises(FixkitError, match="revision 'step7'"):
        load_weights(tiny.llama(), "nobody/tiny", revision="step7")


@pytest.mark.parametrize("weights", [None, "./saved"])
def test_a_revision_needs_a_hub_id(weights):
    with pytest.raises(fixkit.ConfigError, match="needs a hub id"):
        fixkit.Config(init={"weights": weights, "revision": "v1"})
    with pytest.raises(FixkitError, match="needs a hub id"):
        load_weights(tiny.llama(), "./saved", revision="v1")
