"""litgpt's own fine-tuning commands, under ``fixkit run`` and without it."""

import copy
import json
import sys
from pathlib import Path

import litgpt
import pytest
import torch
from litgpt import adapter_v2, lora
from litgpt.utils import chunked_cross_entropy, save_config
from torch.testing import assert_close

import fixkit
from tests.processes import FIXKIT, run

SETTINGS = """
--precision 32-true --optimizer SGD --data JSON --data.json_path data.json --data.num_workers 0
--data.val_split_fraction 0.2 --train.max_steps 3 --train.global_batch_size 4
--train.micro_batch_size 2 --train.lr_warmup_steps 1 --eval.max_new_tokens 2
"""


def write_model_and_data():
    folder = Path("model")
    folder.mkdir()
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 512, "padded_vocab_size": 64}
    config = litgpt.Config(name="tiny", **sizes)
    torch.save(litgpt.GPT(config).state_dict(), folder / "lit_model.pth")
    save_config(config, folder)
    words = ["<unk>", "</s>", *(f"w{i}" for i in range(62))]
    vocabulary = {word: index for index, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    special = {"eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    outputs = {i: " ".join(words[2:] * 4 + words[i : 2 * i]) for i in range(2, 22)}
    rows = [{"instruction": words[i], "output": output} for i, output in outputs.items()]
    Path("data.json").write_text(json.dumps(rows))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["finetune_full", "finetune_lora"])
def test_a_recipe(recipe):
    write_model_and_data()
    # LoRA's slices have 256 tokens: each is less than a chunk, and together they are more.
    Path("fixkit.yaml").write_text("{report: {path: report.json}, loss: {chunk_tokens: 300}}")
    command = [sys.executable, "-m", "litgpt", recipe, "model", *SETTINGS.split(), "--out_dir"]
    run(*command, "without")
    run(*FIXKIT, "run", *command, "with")
    folders = ("model", "without/final", "with/final")
    start, expected, got = (torch.load(f"{folder}/lit_model.pth") for folder in folders)
    expected, got = (weights.get("model", weights) for weights in (expected, got))
    assert any(not torch.equal(start[name], expected[name]) for name in start)
    changes = ({name: one[name] - start[name] for name in start} for one in (got, expected))
    assert_close(*changes, rtol=1e-4, atol=1e-7)
    findings = json.loads(Path("report.json").read_text())["findings"]
    assert "health" in {found["fix"] for found in findings}
    outcomes = [(f["setting"], f["effect"]) for f in findings if f["status"] != "not_needed"]
    assert outcomes == [("loss.chunk_tokens", "same_result")]


MODELS = {
    "full": (litgpt, {}, 0),
    "LoRA": (lora, {"lora_r": 2, "lora_query": True}, 16),
    "LoRA on the head": (lora, {"lora_r": 2, "lora_head": True}, 16),
    "adapter v2": (adapter_v2, {"adapter_start_layer": 0}, 16),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_chunked_with_the_same_gradients(kind):
    package, options, slice_size = MODELS[kind]
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 200, "padding_multiple": 256}
    expected = package.GPT(package.Config(**sizes, **options, final_logit_softcapping=30.0))
    for parameter in expected.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    if package is lora:
        lora.mark_only_lora_as_trainable(expected)
    model, ids = copy.deepcopy(expected), torch.randint(200, (2, 70))
    report = fixkit.apply(model, {"loss": {"chunk_tokens": 40}})
    for one in (expected, model):
        logits = one(ids, lm_head_chunk_size=slice_size)
        chunked_cross_entropy(logits, ids, chunk_size=32).backward()
    assert_close(*([p.grad for p in one.parameters()] for one in (model, expected)))
    assert {found.status for found in report.findings if found.fix == "loss"} == {"fixed"}
