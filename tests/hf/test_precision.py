"""The precision fix on transformers and PEFT models."""

import copy

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import fixkit
from tests.core.precision.models import assert_as_close_as_fp16, gradient, train_only
from tests.hf import tiny

IDS = torch.arange(3, 19).view(2, 8) * 5 % 37 + 3
BATCH = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "labels": IDS}
COMMON = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 2}
T5 = {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 2, "dropout_rate": 0.0}
SETTINGS = {
    "llama": LLAMA,
    "mixtral": {**LLAMA, "num_local_experts": 2},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "t5": {**T5, "decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
    "gemma3_text": {**LLAMA, "hidden_size": 24, "head_dim": 8},
}
PARTS = {
    "llama": ["", "embed", "norm", "layers.1", "lm_head", "q_proj"],
    "mixtral": ["embed", "experts", "gate."],
    "gpt2": ["wte", "ln_", "bias", "c_attn.weight"],
    "t5": ["shared", "layer_norm", "decoder.block.1", "relative_attention_bias"],
}


def build(kind, **more):
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, **(COMMON | SETTINGS[kind]), **ids, **more)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(config).train()


def references(model):
    """The gradients of the unpatched fp16 model, and of the same weights in fp32."""
    copies = copy.deepcopy(model), copy.deepcopy(model).float()
    return [gradient(each, each(**BATCH).loss) for each in copies]


@pytest.mark.parametrize(("kind", "part"), [(k, part) for k in PARTS for part in PARTS[k]])
def test_any_part_trains_and_generates(kind, part):
    model = train_only(build(kind).half(), part)
    unpatched, exact = references(model)
    fixkit.upcast_trainable(model)
    assert all((p.dtype == torch.float32) == p.requires_grad for p in model.parameters())
    for autocast in (False, True):
        model.gradient_checkpointing_disable()
        for checkpointing in (False, True):
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            with torch.autocast("cpu", torch.float16, enabled=autocast):
                loss = model.train()(**BATCH, use_cache=False).loss
            assert_as_close_as_fp16(gradient(model, loss), unpatched, exact)
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            assert len(model.eval().generate(IDS, max_new_tokens=2, do_sample=False)) == 2


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("part", ["", "embed", "norm", "lm_head"])
def test_the_chunked_loss_works_on_an_upcast_model(part, autocast):
    model = train_only(build("llama").half(), part)
    unpatched, exact = references(model)
    report = fixkit.apply(model, {"loss": {"chunk_tokens": 4}})
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        loss = model(**BATCH).loss
    assert_as_close_as_fp16(gradient(model, loss), unpatched, exact)
    assert [finding.status for finding in report.findings if finding.fix == "loss"] == ["fixed"]


def test_lora_with_modules_to_save_trains_under_a_scaler():
    def scaled_gradient(model):
        model.zero_grad()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=256), torch.optim.AdamW(trained)
        with torch.autocast("cpu", torch.float16):
            loss = model(**BATCH).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        return torch.cat([parameter.grad.flatten() for parameter in trained])

    lora = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False
    )
    base = build("llama", tie_word_embeddings=True).half()
    model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False)
    unpatched, exact = references(model)
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaled_gradient(model)

    parameters = list(model.parameters())
    fixkit.upcast_trainable(model)
    assert_as_close_as_fp16(scaled_gradient(model), unpatched, exact)
    assert_as_close_as_fp16(gradient(model, model(**BATCH).loss), unpatched, exact)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert all((p.dtype == torch.float32) == p.requires_grad for p in parameters)
    assert base.lm_head.weight is base.model.embed_tokens.weight


def test_a_model_whose_adapters_are_already_fp32_is_untouched():
    model = peft.get_peft_model(build("llama").half(), peft.LoraConfig(target_modules=["q_proj"]))
    logits = model(IDS).logits
    assert [finding.status for finding in fixkit.upcast_trainable(model)] == ["not_needed"]
    assert torch.equal(model(IDS).logits, logits)


def lora_run(config, base=torch.float16, *, fp32_adapters=True, autocast="bf16", **args):
    """Return the weights and the report of two steps of the Trainer."""
    lora = peft.LoraConfig(target_modules=["q_proj"])
    model = peft.get_peft_model(tiny.llama().to(base), lora, autocast_adapter_dtype=fp32_adapters)
    trainer = tiny.trainer(model, args={"max_steps": 2, "bf16": autocast == "bf16", **args})
    if autocast == "fp16":  # As on an accelerator.
        model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    report = config and fixkit.apply(trainer, {"report": False, **config})
    trainer.train()
    return model.state_dict(), report


def precision_rows(report):
    found = (finding for finding in report.findings if finding.fix == "precision")
    return [(f.status, f.effect) for f in found if f.status != "not_needed"]


@pytest.mark.parametrize("autocast", ["bf16", "fp16", None])
@pytest.mark.parametrize("base", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fp32_adapters", [True, False])
def test_lora_that_trains_without_fixkit_trains_alike_in_any_dtypes(base, fp32_adapters, autocast):
    settings = {"fp32_adapters": fp32_adapters, "autocast": autocast, "optim": "sgd"}
    unpatched, _ = lora_run(None, base, **settings)
    weights, report = lora_run({"loss": False}, base, **settings)
    torch.testing.assert_close(weights, unpatched, rtol=0, atol=0)
    assert not tiny.warned_of(report)


@pytest.mark.parametrize(
    ("optim", "effect"), [("adamw_torch", "rescued"), ("adamw_torch_fused", "changed_result")]
)
def test_fp16_adapters_under_bf16_autocast_train_as_fp32_ones(optim, effect):
    settings = {"optim": optim, "adam_epsilon": 1e-8, "fp32_adapters": False}
    unpatched, _ = lora_run(None, **settings)
    assert all(w.isfinite().all() for w in unpatched.values()) == (effect == "changed_result")
    weights, report = lora_run({"loss": False}, **settings)
    assert precision_rows(report) == [("fixed", effect)]
    reference, _ = lora_run(None, **{**settings, "fp32_adapters": True})

    def distance(found):
        names = [name for name in reference if "lora_B" in name]
        return torch.cat([(found[name] - reference[name]).flatten() for name in names]).norm()

    assert distance(weights) < 0.1 * distance(unpatched).nan_to_num(torch.inf)
    exact, report = lora_run({"loss": False, "mode": "exact"}, **settings)
    torch.testing.assert_close(exact, weights if effect == "rescued" else unpatched, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["exact", "observe"])
def test_the_trainers_fused_adam_under_a_scaler_in_each_mode(mode, capsys):
    args = {"optim": "adamw_torch_fused", "fp16": True, "max_steps": 1}
    trainer = tiny.trainer(tiny.llama().half(), args=args)
    tiny.add_cpu_scaler(trainer.accelerator)
    report = fixkit.apply(trainer, {"mode": mode})
    if mode == "exact":
        trainer.train()
        assert precision_rows(report) == [("fixed", "rescued")]
    else:
        assert "unscale" in capsys.readouterr().err
        with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
            trainer.train()
        assert precision_rows(report) == [("warning", "none")]


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_halved_model_becomes_the_model_that_an_fp32_load_gives(kind):
    model, exact = build(kind).half(), build(kind)
    exact.load_state_dict(model.state_dict())
    assert not torch.equal(copy.deepcopy(model).float()(IDS).logits, exact(IDS).logits)
    embedded = model.get_input_embeddings()(IDS)
    rng = torch.get_rng_state()

    assert [finding.status for finding in fixkit.upcast_trainable(model)] == ["fixed"]
    assert torch.equal(torch.get_rng_state(), rng)
    assert torch.equal(model(IDS).logits, exact(IDS).logits)
    expected = exact(inputs_embeds=embedded.float()).logits
    assert torch.equal(model(inputs_embeds=embedded).logits, expected)


@pytest.mark.slow
def test_pythia_in_fp16_trains_with_adam():
    def train(dtype, fix=False):
        name = "EleutherAI/pythia-70m"
        model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=dtype).train()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
        if fix:
            fixkit.apply(model, {"loss": False})
        model(IDS[:1, :4], labels=IDS[:1, :4]).loss.backward()
        optimizer.step()
        return model.state_dict()

    assert not all(tensor.isfinite().all() for tensor in train(torch.float16).values())
    fixed, exact = train(torch.float16, fix=True), train(torch.float32)
    assert all(torch.equal(fixed[name], exact[name]) for name in exact)
