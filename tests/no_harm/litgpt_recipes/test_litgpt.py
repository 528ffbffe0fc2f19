"""litgpt's own fine-tuning commands, under ``fixkit run`` and without it."""

import json
import sys
from pathlib import Path

import litgpt
import pytest
import torch
from litgpt.utils import save_config
from torch.testing import assert_close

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
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 128, "padded_vocab_size": 64}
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
    rows = [{"instruction": words[i], "output": " ".join(words[i : 2 * i])} for i in range(2, 22)]
    Path("data.json").write_text(json.dumps(rows))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["finetune_full", "finetune_lora"])
def test_a_recipe(recipe):
    write_model_and_data()
    Path("fixkit.yaml").write_text("report: {path: report.json}")
    command = [sys.executable, "-m", "litgpt", recipe, "model", *SETTINGS.split(), "--out_dir"]
    run(*command, "without")
    run(*FIXKIT, "run", *command, "with")
    folders = ("model", "without/final", "with/final")
    start, expected, got = (torch.load(f"{folder}/lit_model.pth") for folder in folders)
    expected, got = (weights.get("model", weights) for weights in (expected, got))
    assert any(not torch.equal(start[name], expected[name]) for name in start)
    assert_close(got, expected, rtol=0, atol=0)
    findings = json.loads(Path("report.json").read_text())["findings"]
    assert "health" in {found["fix"] for found in findings}
    assert [found for found in findings if found["status"] != "not_needed"] == []
