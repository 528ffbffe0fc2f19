import json
import re

import pytest
import torch
import transformers
from typer.testing import CliRunner

import fixkit
from fixkit.commands.cli import app
from fixkit.commands.plan.options import GIB
from fixkit.commands.plan.trace import Step, trace_blocks
from fixkit_hf.models import build_model
from tests.core.plan.support import allocated_peak
from tests.hf import tiny

SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 5, "vocab_size": 3000}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def plan(*arguments, **options):
    runner = CliRunner(env={"COLUMNS": "80"}, **options)
    return runner.invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False).output


def saved(kind, **fields):
    transformers.AutoConfig.for_model(kind, **fields).save_pretrained(kind)
    return f"./{kind}"


def test_a_7b_model_with_adamw_does_not_fit_80_gb_and_each_suggestion_does(tmp_path):
    model = saved("mistral")  # The defaults are those of the 7B model.
    answer = json.loads(plan(model, "--optimizer", "adamw", "--memory", "80GB", "--json"))
    fixed = answer["with_fixkit"]
    assert (answer["parameters"], answer["fits"]) == (7_241_732_096, False)
    assert fixed["peak_in"] == "optimizer step"
    assert fixed["optimizer_state"] == 2 * fixed["gradients"] == 8 * answer["parameters"]
    assert len(answer["ways_out"]) == 3
    for suggestion in answer["ways_out"]:
        text = " ".join(suggestion["changes"])
        settings = dict(re.findall(r"precision\.(\w+): (\w+)", text))
        (tmp_path / "fixkit.yaml").write_text(json.dumps({"precision": settings}))
        options = " ".join(re.findall(r"--[\w -]+", text)).split()
        again = json.loads(plan(model, *options, "--json"))
        assert again["fits"]
        assert again["with_fixkit"]["total"] == suggestion["total"] <= 80 * GIB


@pytest.mark.parametrize("charset", ["utf-8", "ascii"])
def test_the_table_fits_80_columns_and_a_log_file(charset):
    model = saved("llama", **{**SMALL, "vocab_size": 128_000}, **HEADS)
    options = ["--batch", 16, "--memory", 8, "--devices", 2, "--teacher", model]
    text = plan(model, *options, charset=charset)
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    assert re.search(r"logits +\d\d\.\d GiB (█|#){10,} +\d{3} MiB", text)
    for words in ("Fits: yes", "Without fixkit it does not", "DDP: each device", "Traced on a CPU"):
        assert words in text


@pytest.mark.parametrize(
    ("kind", "fields", "options"),
    [
        ("llama", {**SMALL, **HEADS}, ["--lora", 4]),
        (
            "gpt2",
            {"n_embd": 64, "n_layer": 4, "n_head": 4, "vocab_size": 3000},
            ["--checkpointing"],
        ),
    ],
)
def test_the_estimate_is_close_to_what_the_allocator_records(tmp_path, kind, fields, options):
    model = saved(kind, **fields)
    (tmp_path / "fixkit.yaml").write_text("{loss: {chunk_tokens: 64}, report: false}")
    shape = ["--batch", 4, "--length", 128, "--device", "cpu", "--precision", "fp32"]
    answer = json.loads(plan(model, *shape, *options, "--json"))

    def train(fixed):
        real = build_model(model, torch.float32, answer["setup"]["lora"], kind == "gpt2")
        real.to_empty(device="cpu").tie_weights()
        for tensor in (*real.parameters(), *real.buffers()):
            tensor.detach().fill_(0.01)
        if fixed:
            fixkit.apply(real, {"loss": {"chunk_tokens": 64}, "init": False, "report": False})
        optimizer = torch.optim.AdamW(real.parameters())
        ids = torch.randint(3000, (4, 128))
        for _ in range(2):
            real(
                input_ids=ids, attention_mask=torch.ones_like(ids).triu(), labels=ids
            ).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    for side, fixed in (("without_fixkit", False), ("with_fixkit", True)):
        measured = allocated_peak(lambda fixed=fixed: train(fixed))
        assert answer[side]["peak"] == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gemma2", {**SMALL, **HEADS, "head_dim": 16}),
        ("bert", {**SMALL, "num_attention_heads": 4}),
        ("t5", {"d_model": 64, "num_layers": 5, "num_heads": 2, "decoder_start_token_id": 0}),
    ],
)
def test_repeating_a_block_gives_the_peak_of_tracing_every_block(kind, fields):
    model = build_model(saved(kind, **fields), torch.float32, None, kind == "gemma2")
    step = Step(batch=2, length=24, autocast=torch.bfloat16)
    short, whole = (trace_blocks(model, step, None, every=every) for every in (False, True))
    assert short.live.sum(1).max() == pytest.approx(whole.live.sum(1).max(), rel=1e-3)
    assert short.heads[0].tokens == 48


def test_a_mixture_of_experts_is_planned_or_else_explained():
    model = saved("mixtral", **{**SMALL, "num_hidden_layers": 1}, **HEADS)
    if transformers.__version__.startswith("4."):
        with pytest.raises(fixkit.FixkitError, match="shapes depend on its values"):
            plan(model)
    else:
        assert json.loads(plan(model, "--json"))["with_fixkit"]["activations"] > 2 * 1024 * 256 * 4


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, r"has no config\.json"),
        ("{", "Cannot read a model config"),
        ('{"model_type": "newest"}', "knows this architecture"),
        ('{"model_type": "vit"}', "is a vit model"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "fixkit never runs"),
    ],
)
def test_a_model_that_cannot_be_built_is_explained_and_its_code_is_not_run(tmp_path, config, cause):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(fixkit.FixkitError, match=cause):
        plan(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_choose_an_attention_kernel_from_the_hub(tmp_path):
    config = {"model_type": "llama", **SMALL, **HEADS, "attn_implementation": "./no/such/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert build_model("config.json", None, None, False).config._attn_implementation == "sdpa"


def test_a_trainer_that_runs_out_of_memory_says_where_it_went():
    model = tiny.llama()
    model.model.norm.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    trainer = tiny.trainer(model)
    fixkit.apply(trainer, tiny.CHUNKED)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as caught:
        trainer.train()
    for words in ("optimizer state", "estimated for 4 x 12 tokens", "in chunks", "fixkit plan"):
        assert words in str(caught.value)
