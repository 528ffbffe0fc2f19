"""Past a limit a batch is refused before any memory is allocated for it."""

import pytest
import torch
from torch.utils.data import default_collate

from fixkit import Collator, FixkitError
from tests.core.collate.helpers import findings, guarded


def nested(levels, wrap):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


def stack(samples):
    return default_collate([{key: torch.as_tensor(s[key]) for key in s} for s in samples])


def holding_itself():
    value = [1]
    value += [value, 1]
    return value


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"k": v}], ids=["lists", "dicts"])
def test_the_limit_on_nesting(wrap):
    assert "a" in Collator()([{"a": nested(31, wrap)}] * 2)
    for levels in (32, 1000):
        with pytest.raises(FixkitError, match="Sample 1, key 'a', is nested more than 32"):
            Collator()([{"a": 1}, {"a": nested(levels, wrap)}])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (holding_itself(), "contains itself"),
        (nested(30, lambda v: [v, v]), "more than 268,435,456 values"),
        (range(10**12), "more than 268,435,456 values"),
    ],
    ids=["cycle", "shared lists", "range"],
)
def test_a_small_sample_that_unfolds_is_refused(value, message):
    with pytest.raises(FixkitError, match=f"Sample 0, key 'a', .*{message}"):
        Collator()([{"a": value}])


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("input_ids", [[1]] * 600 + [[1] * 500_000]),
        ("audio", [torch.ones(1)] * 600 + [torch.ones(500_000)]),
        ("grid", [torch.ones(1, 30_000), torch.ones(30_000, 1)]),
    ],
)
def test_the_limit_on_padding(key, values):
    samples = [{key: value} for value in values]
    for collate in (Collator(), guarded(stack, fill={key: 0})[0]):
        with pytest.raises(
            FixkitError, match=f"key '{key}' .* Sample {len(samples) - 1} is the longest"
        ):
            collate(samples)


def test_the_guard_leaves_a_deep_sample_to_a_collator_that_takes_it():
    guard, report = guarded(len)
    assert guard([{"tree": nested(40, lambda v: [v])}]) == 1
    assert not findings(report, "warning")
