"""What a release stored still opens, and its import paths still work. See tests/stored/make.py."""

import importlib
import json
import pickle
import sys

import pydantic
import pytest
import torch

import fixkit
from fixkit._moved import MOVED
from tests.processes import ROOT, run
from tests.stored.make import FINDING, SETTINGS

RELEASE = ROOT / "tests/stored/release-3c6e10e"
PATHS = json.loads((RELEASE / "import_paths.json").read_text())


def unpickled(name):
    return pickle.loads((RELEASE / f"pydantic{pydantic.VERSION[0]}/{name}.pickle").read_bytes())


@pytest.mark.parametrize("file", sorted((RELEASE / "configs").iterdir()), ids=lambda f: f.name)
def test_a_config_file(file):
    assert fixkit.load_config(file) == fixkit.load_config(SETTINGS)


def test_a_json_report():
    stored = json.loads((RELEASE / "report.json").read_text())
    report = fixkit.Report()
    for row in stored["findings"]:
        report.add(fixkit.Finding(**{key: row[key] for key in row.keys() - {"message"}}))
    for now in (report.to_dict(), unpickled("report").to_dict()):
        rows = zip(now["findings"], stored["findings"], strict=True)
        assert all(old.items() <= new.items() for new, old in rows)
        assert now["format_version"] == stored["format_version"]


def test_a_pickled_finding():
    assert unpickled("finding") == fixkit.Finding(*FINDING)


def test_a_pickled_config_gets_the_keys_that_are_new():
    config, expected = unpickled("config"), fixkit.load_config(SETTINGS)
    assert type(config) is fixkit.Config
    assert config == expected == pickle.loads(pickle.dumps(config))
    assert config.model_dump() == expected.model_dump()
    assert config.init.overwrite is None


def test_a_pickled_session_and_run():
    session, stored = unpickled("session"), unpickled("run")
    assert session.config == stored.config == fixkit.load_config(SETTINGS)
    assert session.report.findings == [fixkit.Finding(*FINDING)]
    assert (stored.training, stored.called_again) == (True, ())
    session.config = {"report": False}
    model = torch.nn.Linear(2, 2).half()
    session.fix(session.describe(model))
    assert model.weight.dtype == torch.float32


@pytest.mark.parametrize("public", [name for name in PATHS if ".testing." not in name])
def test_a_public_name_is_in_the_module_that_defined_it(public):
    package, _, name = public.rpartition(".")
    old, new = map(importlib.import_module, (PATHS[public], package))
    assert getattr(old, name) is getattr(new, name)


@pytest.mark.parametrize("old", MOVED)
def test_every_moved_name_leads_somewhere(old):
    module = importlib.import_module(f"fixkit.{old}")
    assert all(getattr(module, name) is not None for name in MOVED[old])
    assert not hasattr(module, "absent")


@pytest.mark.slow
@pytest.mark.parametrize("old", ["config.sources", "collate.collator", "adapting.parts", "report"])
def test_an_old_path_can_be_the_first_import(old):
    name = next(iter(MOVED[old]))
    code = f"import fixkit.{old}; fixkit.{old}.{name}; from fixkit.{old} import {name}; print('ok')"
    assert run(sys.executable, "-c", code).stdout == "ok\n"
