"""A collator that a release pickled gives the batch that it gave then."""

import importlib
import json
import pickle

import pytest

from tests.core.test_stored import PATHS, RELEASE
from tests.stored.make import SAMPLES, as_json

FILES = sorted((RELEASE / "collators").glob("*.pickle"))


@pytest.mark.filterwarnings("ignore:fixkit.*truncated")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_pickled_collator(file):
    collator = pickle.loads(file.read_bytes())
    for each in (collator, pickle.loads(pickle.dumps(collator))):
        batch = each(SAMPLES[file.stem.partition("-")[0]])
        assert as_json(dict(batch)) == json.loads(file.with_suffix(".json").read_text())


def test_its_counts_go_on():
    collator = pickle.loads((RELEASE / "collators/chat-used.pickle").read_bytes())
    assert collator.counts.samples == 2
    collator(SAMPLES["chat"])
    assert collator.counts.samples == 4


def test_the_suites_names_are_in_the_modules_that_defined_them():
    suite = importlib.import_module("fixkit.testing")
    for public, home in PATHS.items():
        if public.startswith("fixkit.testing."):
            name = public.rpartition(".")[2]
            assert getattr(importlib.import_module(home), name) is getattr(suite, name)
