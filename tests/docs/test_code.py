"""Every block of code in the manual runs, or is part of a file that does."""

import functools
import itertools
import shlex

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from torch.utils.data import DataLoader

import fixkit
from fixkit.testing import Job, samples
from tests.docs import public_api
from tests.hf import tiny
from tests.lightning_plugin import driver
from tests.pages import PAGES, blocks, quotations, run_block
from tests.processes import ROOT

LAUNCHERS = ("python", "torchrun", "accelerate", "composer", "ludwig")
NAMES = [page.name for page in PAGES]
# Their frameworks are in other environments, where test_page.py runs them.
ELSEWHERE = ("composer.md", "ludwig.md")
DOWNLOADS = ("conversations.md", "init.md", "packing.md")


def granted(page):
    """What a reader of the page is expected to have."""
    model, rows = samples.llama(), samples.rows()
    batch = samples.stack(rows[:4])
    names = {"fixkit": fixkit, "torch": torch, "F": F, "model": model, "batch": batch}
    names |= {"tokenizer": samples.tokenizer(), "optimizer": torch.optim.AdamW(model.parameters())}
    if page in ("README.md", "hf.md"):
        args = transformers.TrainingArguments(**tiny.settings(max_steps=1))
        names |= {"Trainer": transformers.Trainer, "args": args, "rows": rows}
        names["trainer"] = transformers.Trainer(model, args, train_dataset=rows)
        model.save_pretrained("path/or/hub-id")
    elif page == "lightning.md":
        names["Trainer"] = functools.partial(L.Trainer, max_steps=1, **driver.QUIET)
        names["module"] = driver.Module(Job())
        names["loader"] = DataLoader(rows, 4, collate_fn=samples.stack)
    elif page == "loss.md":
        names |= {"student": model, "teacher": samples.llama(1), "labels": torch.arange(5)}
        names["mask"] = batch["attention_mask"].unsqueeze(-1)
        for prefix in ("", "teacher_"):
            names |= {f"{prefix}hidden": torch.randn(5, 4), f"{prefix}weight": torch.randn(9, 4)}
    return names


@pytest.mark.parametrize(
    ("page", "index"),
    [
        pytest.param(page, index, marks=[pytest.mark.slow] if page in DOWNLOADS else [])
        for page in NAMES
        for index in range(len(blocks(page, "python")))
        if page not in ELSEWHERE
    ],
)
def test_python_runs(page, index):
    names = run_block(page, index, **granted(page))
    if "loss" in names:
        assert names["loss"].isfinite()
    for finding in names["report"].findings if "report" in names else names.get("findings", ()):
        assert finding.status in ("fixed", "not_needed"), finding


@pytest.mark.parametrize(("file", "code"), [each for page in NAMES for each in quotations(page)])
def test_a_quotation_is_in_its_file(file, code):
    assert code in file.read_text()


@pytest.mark.parametrize("code", [code for page in NAMES for code in blocks(page, "yaml")])
def test_yaml_is_a_valid_config(code, tutorial):
    data = yaml.safe_load(code)
    if "trainer" in data and "callbacks" in data["trainer"]:
        data = data["trainer"]["callbacks"][0]["init_args"]
    data = data.get("algorithms", data)
    assert isinstance(fixkit.load_config(data.get("fixkit", data) or {}), fixkit.Config)


@pytest.mark.parametrize("page", NAMES)
def test_commands_name_flags_and_files_that_exist(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        for word in words:
            if word.startswith(("scripts/", "examples/", "benchmarks/")):
                assert (ROOT / word).exists()
        if words[0] == "fixkit":
            options = public_api.commands()[words[1]].params
            flags = {flag for each in options for flag in (*each.opts, *each.secondary_opts)}
            ours = words[2:]
            if words[1] in ("run", "compare"):  # Their options end where the user's command starts.
                ours = itertools.takewhile(lambda word: word not in LAUNCHERS, ours)
            assert {word for word in ours if word.startswith("--")} <= flags
