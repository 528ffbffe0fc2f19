"""Runs an extra's example on a tiny model, with an installed fixkit: installed_job.py EXTRA."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import fixkit

extra = sys.argv[1]
assert Path(fixkit.__file__).is_relative_to(sys.prefix), fixkit.__file__

backend = ByteLevelBPETokenizer()
backend.train(["ludwig_chat.csv"], vocab_size=400, special_tokens=["<|im_end|>"])
backend.save("tokenizer.json")
words = PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", eos_token="<|im_end|>")
words.pad_token = words.eos_token
words.save_pretrained("model")
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=400, num_hidden_layers=1, eos_token_id=0, **sizes)
LlamaForCausalLM(config).save_pretrained("model")

ours = {"report": {"path": str(Path("report.json").absolute())}, "loss": {"chunk_tokens": 16}}
if extra == "ludwig":
    settings = yaml.safe_load(Path("ludwig_chat.yaml").read_text())
    settings |= {"base_model": str(Path("model").absolute()), "fixkit": ours}
    settings["trainer"]["epochs"] = settings["generation"]["max_new_tokens"] = 1
    Path("tiny.yaml").write_text(yaml.safe_dump(settings))
    job = ["ludwig", "train", "--config", "tiny.yaml", "--dataset", "ludwig_chat.csv"]
else:
    Path("ours.json").write_text(json.dumps(ours))
    os.environ["FIXKIT_CONFIG"] = "ours.json"
    script = "finetune.py" if extra == "hf" else f"{extra}_finetune.py"
    job = ["python", script, "--model", "model", "--steps", "2"]
subprocess.run(["fixkit", "run", *job], check=True)

findings = json.loads(Path("report.json").read_text())["findings"]
assert {"loss", "collate"} <= {found["fix"] for found in findings if found["status"] == "fixed"}
assert "stopped" not in {found["status"] for found in findings}
