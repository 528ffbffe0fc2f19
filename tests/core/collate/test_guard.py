"""The guard on batches that stack, and on errors that are not about shapes."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import fixkit
from fixkit import Collator, FixkitError
from fixkit.adapting import SplitBatch, without_guard
from fixkit.faults import RAISE_VARIABLE
from fixkit.fixes.collate import rescue
from tests.core.collate.helpers import Bag, Maskless, findings, guarded, messages, through_loader
from tests.core.collate.rescuing import outcomes, rescuing


class Cutting:
    def __init__(self):
        self.length, self._calls = 2, 0

    def __call__(self, samples, scale=1):
        self._calls += 1
        return torch.tensor([sample[: self.length] for sample in samples]) * scale


def ragged():
    return [{"input_ids": [5, 6, 7, 2]}, {"input_ids": [8, 2]}]


def stack(samples):
    return {"input_ids": torch.tensor([sample["input_ids"] for sample in samples])}


def test_a_good_batch_passes_through_untouched():
    calls = []

    def collate(samples):
        calls.append((samples, list(samples), {**stack(samples), "noise": torch.rand(1)}))
        return calls[-1][2]

    guard, report = guarded(collate)
    samples = [{"input_ids": [5, 2]}, {"input_ids": [6, 2]}]
    for count in range(1, 7):
        torch.manual_seed(0)
        batch, after = guard(samples), torch.rand(1)
        assert len(calls) == count
        given, members, made = calls[-1]
        assert given is samples
        assert members[0] is samples[0]
        assert made is batch
        torch.manual_seed(0)
        assert torch.equal(torch.rand(1), batch["noise"])
        assert torch.equal(torch.rand(1), after)
    assert [found.status for found in report.findings] == ["not_needed"]


def test_nested_values_are_never_read():
    class Unread(list):
        def __iter__(self):
            raise AssertionError

        __getitem__ = __len__ = __iter__

    guard, report = guarded(len)
    for _ in range(6):
        assert guard([{"tree": [Unread()] * 20, "other": Unread()}] * 2) == 2
    assert [found.status for found in report.findings] == ["not_needed"]


def test_attributes_are_the_collators():
    collator = Cutting()
    guard, _ = guarded(collator)
    guard.length, guard._note, guard.collate_fn = 3, "private", "its own"
    assert guard([[1, 2, 3, 4]], scale=2).tolist() == [[2, 4, 6]]
    assert (collator._note, guard._calls, guard.collate_fn) == ("private", 1, "its own")
    assert vars(guard) is vars(collator)
    assert "length" in dir(guard)
    assert without_guard(guard) is collator
    del guard.length
    assert not hasattr(collator, "length")
    assert not hasattr(guard, "length")


@pytest.mark.parametrize("collator", [Cutting(), default_collate, functools.partial(stack)])
def test_it_looks_like_the_collator(collator):
    guard, _ = guarded(collator)
    assert isinstance(guard, type(collator))
    assert guard == collator
    assert guard in {collator}
    assert repr(guard) == repr(collator)
    assert inspect.signature(guard) == inspect.signature(collator)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda guard: pickle.loads(pickle.dumps(guard))]
)
def test_a_copy_is_guarded_and_has_its_own_collator(clone):
    guard, _ = rescuing(Cutting())
    other = clone(guard)
    other.length = 3
    assert guard.length == 2
    assert isinstance(other([[1], [1, 2, 3]]), SplitBatch)


def test_a_collator_that_holds_its_loader_pickles():
    collator = Cutting()
    collator.guard, _ = guarded(collator)
    for again in (pickle.loads(pickle.dumps(collator.guard)), copy.deepcopy(collator.guard)):
        assert again.guard is again


@pytest.mark.parametrize("error", [KeyError("x"), ValueError("not of equal size"), TypeError("no")])
def test_an_error_of_every_sample_goes_on(error):
    def collate(samples):
        raise error

    guard, report = rescuing(collate)
    with pytest.raises(type(error)) as caught:
        guard(ragged())
    assert caught.value is error
    assert not outcomes(report)


@pytest.mark.parametrize("lengths", [(2, 2), (2, 3)])
def test_a_collators_own_check_of_the_batch_is_not_bypassed(lengths):
    def collate(samples):
        if len({sample["task"] for sample in samples}) > 1:
            raise ValueError("stack expects each tensor to be equal size")
        return stack(samples)

    samples = [{"input_ids": [5] * n, "task": task} for n, task in zip(lengths, "ab", strict=True)]
    with pytest.raises(ValueError, match="equal size"):
        rescuing(collate)[0](samples)


def test_the_text_of_a_shape_error_does_not_matter():
    def collate(samples):
        assert len({len(sample["input_ids"]) for sample in samples}) == 1
        return stack(samples)

    batch = rescuing(collate)[0](ragged())
    assert [part["input_ids"].tolist() for part in batch.parts] == [[[5, 6, 7, 2]], [[8, 2]]]
    assert batch.indices == [[0], [1]]
    assert batch.cause.startswith("AssertionError")


def popping(samples):
    return stack([{"input_ids": [*sample.pop("input_ids"), 9]} for sample in samples])


def reassigning(samples):
    for sample in samples:
        sample["input_ids"] = [*sample["input_ids"], 9]
    return stack(samples)


def appending(samples):
    for sample in samples:
        sample["input_ids"].append(9)
    return stack(samples)


def emptying(samples):
    return reassigning([dict(samples.pop(0)) for _ in range(len(samples))])


@pytest.mark.parametrize("collate", [popping, reassigning, appending, emptying])
@pytest.mark.parametrize("good_batches", [0, 8])
def test_a_change_in_place_is_made_once(collate, good_batches):
    guard, _ = rescuing(collate)
    for _ in range(good_batches):
        guard([{"input_ids": [5]}, {"input_ids": [6]}])
    for _ in range(2):
        parts = [part["input_ids"].tolist() for part in guard(ragged()).parts]
        assert parts == [[[5, 6, 7, 2, 9]], [[8, 2, 9]]]


def test_a_tensor_is_changed_in_place_once():
    guard, _ = rescuing(lambda samples: torch.stack([sample.mul_(2) for sample in samples]))
    parts = guard([torch.tensor([1, 2]), torch.tensor([3])]).parts
    assert [part.tolist() for part in parts] == [[[2, 4]], [[6]]]


def test_a_change_that_cannot_be_undone_stops():
    guard, _ = rescuing(lambda samples: appending([sample["inner"] for sample in samples]))
    with pytest.raises(FixkitError, match="changed its samples in place"):
        guard([{"inner": sample} for sample in ragged()])


@pytest.mark.parametrize("config", [{"mode": "observe"}, {"collate": {"pad_ragged": False}}])
def test_where_nothing_may_be_done_the_collator_is_called_once_and_its_error_goes_on(config):
    collator = Cutting()
    guard, report = rescuing(collator, config)
    with pytest.raises(ValueError, match="expected sequence of length"):
        guard([[1], [1, 2]])
    assert collator._calls == 1
    assert outcomes(report) == {("warning", "none", "collate.pad_ragged")}


def test_exact_mode_rescues():
    assert isinstance(rescuing(stack, {"mode": "exact"})[0](ragged()), SplitBatch)


def test_a_fault_of_ours_lets_the_collators_error_go_on(monkeypatch):
    monkeypatch.delenv(RAISE_VARIABLE, raising=False)
    monkeypatch.setattr(rescue, "check_parts", None)
    guard, report = rescuing(stack)
    with pytest.raises(ValueError, match="expected sequence of length"):
        guard(ragged())
    assert outcomes(report) == {("warning", "none", "collate")}


def test_wrapping_again_does_not_nest():
    session = fixkit.Session({})
    run = session.describe(Bag())
    twice = through_loader(session, run, through_loader(session, run, default_collate))
    assert twice.collate_fn is default_collate


def test_a_collator_of_ours_warns_in_the_report():
    guard, report = guarded(Collator(model=Maskless()))
    pickle.loads(pickle.dumps(guard))
    guard(ragged())
    assert findings(report, "warning") == {("collate", "")}
    assert "'input_ids'" in messages(report, "warning")


@pytest.mark.slow
def test_batches_and_findings_come_back_from_workers():
    guard, report = guarded(default_collate, fill={"x": 0})
    samples = [{"x": torch.ones(n)} for n in (1, 2, 3, 4)]
    loader = DataLoader(samples, 2, collate_fn=pickle.loads(pickle.dumps(guard)), num_workers=1)
    assert [batch["x"].shape for batch in loader] == [(2, 2), (2, 4)]
    assert outcomes(report) == {("fixed", "rescued", "collate.fill")}
