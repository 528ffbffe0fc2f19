"""Loads by transformers and PEFT that do not do what was meant, and their healthy counterparts."""

import contextlib

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, modeling_utils

import fixkit
from fixkit.fixes.init.plugin import fixkit_watch_imports
from tests.core.init.conftest import launch  # noqa: F401
from tests.hf import tiny

SIZES = {"vocab_size": tiny.VOCAB, "hidden_size": 64, "num_hidden_layers": 1}
LORA = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}


@pytest.fixture(autouse=True)
def _as_under_fixkit_run(launch, monkeypatch):  # noqa: F811
    owner = modeling_utils.PreTrainedModel
    monkeypatch.setattr(owner, "from_pretrained", vars(owner)["from_pretrained"])
    launch()
    fixkit_watch_imports()["transformers.modeling_utils"](modeling_utils)
    tiny.llama().save_pretrained("base")


def base(**options):
    return AutoModelForCausalLM.from_pretrained("base", **options)


def warned(model, **args):
    trainer = tiny.trainer(model, args={"max_steps": 2, **args})
    session = fixkit.Session({"report": False})
    session.adopt(trainer)
    with contextlib.suppress(fixkit.FixkitError):  # A model with nothing to train is stopped.
        fixkit.apply(trainer)
        trainer.train()
    found = [f for f in session.report.findings if f.fix == "init" and f.status != "not_needed"]
    return " ".join(finding.message for finding in found)


def rename_keys(file, rename):
    save_file({rename(k): v for k, v in load_file(file).items()}, file, {"format": "pt"})


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module."])
def test_a_checkpoint_saved_from_under_a_wrapper(prefix):
    rename_keys("base/model.safetensors", lambda key: prefix + key)
    model, info = base(output_loading_info=True)
    assert bool(info["missing_keys"]) == bool(prefix)
    assert torch.equal(model.lm_head.weight, tiny.llama().lm_head.weight) != bool(prefix)
    message = warned(model)
    assert f"Remove the prefix {prefix!r}" in message if prefix else message == ""


def test_another_task_with_a_new_head_is_no_fault():
    config = transformers.RobertaConfig(**SIZES, num_attention_heads=2, intermediate_size=8)
    transformers.RobertaForSequenceClassification(config).save_pretrained("roberta")
    model = transformers.RobertaForTokenClassification.from_pretrained("roberta")
    assert tiny.statuses(fixkit.apply(model, {"report": False}))["init"] == {"not_needed"}


@pytest.mark.parametrize("compiled", [False, True])
def test_an_adapter_whose_keys_do_not_match(compiled):
    peft.get_peft_model(base(), peft.LoraConfig(**LORA, init_lora_weights=False)).save_pretrained(
        "a"
    )
    if compiled:
        rename_keys("a/adapter_model.safetensors", "_orig_mod.{}".format)
    model = peft.PeftModel.from_pretrained(base(), "a", is_trainable=True)
    assert ("keys such as '_orig_mod." in warned(model)) == compiled


@pytest.mark.parametrize("twice", ["saved", "loaded", None])
def test_an_adapter_of_a_model_that_was_wrapped_twice(twice):
    def wrapped(model, when=True):
        config = peft.LoraConfig(**LORA, init_lora_weights=False)
        return peft.get_peft_model(model, config) if when else model

    ids, report = torch.tensor([[3, 4]]), fixkit.apply(base(), {"report": False})
    (tuned := wrapped(wrapped(base(), twice == "saved"))).save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(wrapped(base(), twice == "loaded"), "adapter")
    assert torch.equal(loaded(ids).logits, tuned(ids).logits) == (twice is None)
    said = [finding.message for finding in report.findings if finding.status == "warning"]
    cause = {"saved": "Remove one 'base_model.model.'", "loaded": "without get_peft_model"}
    assert cause[twice] in said[0] if twice else not said


def test_a_reloaded_prompt_is_no_fault(recwarn):
    config = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    peft.get_peft_model(base(), config).save_pretrained("prompt")
    peft.PeftModel.from_pretrained(base(), "prompt")(torch.tensor([[3, 4]]))
    assert not [warning for warning in recwarn if "fixkit" in str(warning.message)]


@pytest.mark.parametrize("is_trainable", [False, True])
def test_a_reloaded_adapter_is_frozen(is_trainable):
    peft.get_peft_model(base(), peft.LoraConfig(**LORA)).save_pretrained("adapter")
    model = peft.PeftModel.from_pretrained(base(), "adapter", is_trainable=is_trainable)
    assert any(tensor.requires_grad for tensor in model.parameters()) == is_trainable
    message = warned(model, gradient_checkpointing=True)
    assert message == "" if is_trainable else "is_trainable=True" in message


def test_an_adapter_frozen_with_its_base():
    model = peft.prepare_model_for_kbit_training(
        peft.get_peft_model(base(), peft.LoraConfig(**LORA))
    )
    assert "before get_peft_model" in warned(model, gradient_checkpointing=True)


def test_a_frozen_adapter_under_a_trained_head_is_no_fault():
    peft.get_peft_model(base(), peft.LoraConfig(**LORA)).save_pretrained("adapter")
    model = peft.PeftModel.from_pretrained(base(), "adapter")
    model.get_output_embeddings().requires_grad_()
    assert warned(model) == ""


@pytest.mark.parametrize("room", ["16KB", "1GB"])
@pytest.mark.parametrize("lora", [False, True])
def test_offloaded_layers_are_not_trained(room, lora):
    model = base(device_map="auto", max_memory={"cpu": room}, offload_folder="spill")
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA)) if lora else model
    on_meta = any(tensor.is_meta for tensor in model.parameters() if tensor.requires_grad)
    assert on_meta == (room == "16KB")
    assert ("device_map offloaded" in warned(model)) == on_meta


@pytest.mark.parametrize(
    ("family", "cause"),
    [("llama", None), ("falcon", "FalconLinear"), ("mixtral", "MixtralExperts")],
)
def test_quantization_that_misses_the_layers(family, cause):
    more = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(family, **SIZES, **more)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = base(quantization_config=four_bits, device_map="cpu")
    assert (model.get_memory_footprint() > base().get_memory_footprint() / 2) == bool(cause)
    findings = fixkit.apply(model, {"report": False}).findings
    warnings = [f.message for f in findings if f.topic == "quantization"]
    assert cause in warnings[0] if cause else not warnings


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_prompt_that_is_loaded_again_is_no_fault(kind):
    model = peft.get_peft_model(base(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model.save_pretrained("adapter")
    model.load_adapter("adapter", "default", is_trainable=True)
    assert warned(model) == ""


@pytest.mark.parametrize("seed", [0, 1])
def test_base_weights_that_are_loaded_after_lora_wrapped_their_layers(seed):
    model, source = base(), tiny.llama(seed)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    model.load_state_dict(source.state_dict(), strict=False)
    own, given = (each.model.layers[0].self_attn.q_proj.weight for each in (model, source))
    assert torch.equal(own, given) == (seed == 0)
    assert ("q_proj.base_layer.weight" in warned(wrapped)) == (seed == 1)
