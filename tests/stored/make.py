"""Stores what users keep, as the installed fixkit makes it: python make.py FOLDER.

Run it from a release's own commit, with pydantic 2 and transformers, and again with pydantic 1.
"""

import importlib
import json
import pickle
import sys
from pathlib import Path

import pydantic
import torch
from torch.utils.data import DataLoader

import fixkit

SETTINGS = {
    "init": {"weights": "an-org/a-model", "initialize": "score.*"},
    "precision": False,
    "loss": {"chunk_tokens": 512, "head": "tête"},
    "collate": {"pack": True},
    "report": {"enabled": False},
}
YAML = """# Réglages, 5 € de l'heure
init:
  weights: an-org/a-model
  initialize: score.*
precision: false
loss:
  chunk_tokens: 512
  head: tête
collate:
  pack: true
report: false
"""
TOML = """[tool.fixkit]
init = {weights = "an-org/a-model", initialize = ["score.*"]}
precision = false
loss = {chunk_tokens = 512, head = "tête"}
collate.pack = true
report = false
"""
FINDING = ("loss", "warning", "Seen: é.", "Done.", "loss.head", "lm_head")
IDS = [
    {"input_ids": [5, 6, 7, 1], "labels": [-100, 6, 7, 1]},
    {"input_ids": [8, 1], "labels": [8, 1]},
]
TEXTS = [{"prompt": "w5 w6 ", "completion": "w7 w8 w9"}, {"prompt": "w9 ", "completion": "w4"}]
CHATS = [
    {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
    for q, a in (("w5 w6", "w7"), ("w8", "w9 w10 w11"))
]
TEMPLATE = (
    "{% for m in messages %}{{ 'w2' if m.role == 'user' else 'w3' }} {{ m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}w3 {% endif %}"
)
SAMPLES = {"ids": IDS, "text": TEXTS, "chat": CHATS}


def as_json(value):
    return json.loads(json.dumps(value, default=lambda item: item.tolist()))


def config_files():
    yield from ((f"{e}.yaml", YAML.encode(e)) for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252"))
    yield "tabs.yaml", YAML.replace("  ", "\t").replace("\n", "\r\n").encode()
    yield "tool.toml", TOML.encode()
    yield "dump.json", json.dumps(fixkit.load_config(SETTINGS).model_dump()).encode()


def collators():
    """Yield each with its name, which starts with the kind of samples that it takes."""
    from fixkit.testing import samples

    def tokenizer(side="right"):
        made = samples.tokenizer()
        made.padding_side, made.chat_template = side, TEMPLATE
        return made

    yield "ids-plain", fixkit.Collator(fill={"labels": -1}, max_length=3)
    yield "ids-left", fixkit.Collator(tokenizer("left"), model=samples.llama())
    yield "ids-packed", fixkit.Collator(tokenizer(), model=samples.llama(), pack=True)
    yield "text-unused", fixkit.Collator(tokenizer(), model=samples.llama(), max_length=4)
    used = fixkit.Collator(tokenizer(), model=samples.llama())
    used(CHATS)
    yield "chat-used", used
    session, loader = (
        fixkit.Session({"report": False}),
        DataLoader(IDS, 2, collate_fn=samples.stack),
    )
    session.wrap_loader(session.describe(samples.llama(), tokenizer=tokenizer()), loader)
    yield "ids-guarded", loader.collate_fn


def import_paths():
    """Return the module that defines each public name."""
    paths = {}
    for module in map(importlib.import_module, ("fixkit", "fixkit.adapting", "fixkit.testing")):
        for name in module.__all__:
            if (home := getattr(getattr(module, name), "__module__", "")).startswith("fixkit."):
                paths[f"{module.__name__}.{name}"] = home
    return paths


def main(folder):
    def store(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = None if isinstance(content, bytes) else json.dumps(content, indent=1) + "\n"
        (folder / name).write_bytes(content if text is None else text.encode())

    config, finding = fixkit.load_config(SETTINGS), fixkit.Finding(*FINDING)
    model = torch.nn.Linear(2, 2).half()
    report = fixkit.apply(model, {"report": False})
    report.add(finding)
    session = fixkit.Session(config)
    session.report.add(finding)
    objects = {"config": config, "finding": finding, "report": report, "session": session}
    objects["run"] = session.describe(model, training=True)
    for name, value in objects.items():
        store(f"pydantic{pydantic.VERSION[0]}/{name}.pickle", pickle.dumps(value))
    if pydantic.VERSION.startswith("1."):
        return
    store("report.json", report.to_json().encode())
    store("import_paths.json", import_paths())
    for name, content in config_files():
        store(f"configs/{name}", content)
        assert fixkit.load_config(folder / "configs" / name) == config, name
    for name, collator in collators():
        store(f"collators/{name}.pickle", pickle.dumps(collator))
        batch = as_json(dict(collator(SAMPLES[name.partition("-")[0]])))
        store(f"collators/{name}.json", json.dumps(batch).encode() + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
