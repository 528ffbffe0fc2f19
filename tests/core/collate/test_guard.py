import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import fixkit
from fixkit import Collator, FixkitError
from tests.core.collate.helpers import Bag, Maskless, findings, guarded, messages, through_loader

LABELS = [[5, 6, 7, 2], [8, 2, -100, -100]]
MASK = [[1, 1, 1, 1], [1, 1, 0, 0]]


def ragged():
    return [{"input_ids": [5, 6, 7, 2]}, {"input_ids": [8, 2]}]


def stack(samples, key="input_ids"):
    return torch.tensor([sample[key] for sample in samples])


def item(entries, size, labels):
    return {
        "input_ids": [torch.full((size,), 10 + entry) for entry in range(entries)],
        "attention_mask": torch.ones(size, dtype=torch.long),
        "labels": labels,
    }


def test_a_good_batch_passes_through_untouched():
    calls = []

    def collate(samples):
        calls.append((samples, {"input_ids": stack(samples), "noise": torch.rand(1)}))
        return calls[-1][1]

    guard, report = guarded(collate)
    samples = [{"input_ids": [5, 2]}, {"input_ids": [6, 2]}]
    torch.manual_seed(0)
    batch, after = guard(samples), torch.rand(1)
    assert len(calls) == 1
    assert calls[0][0] is samples
    assert calls[0][1] is batch
    torch.manual_seed(0)
    assert torch.equal(torch.rand(1), batch["noise"])
    assert torch.equal(torch.rand(1), after)
    assert [found.status for found in report.findings] == ["not_needed"]


@pytest.mark.parametrize(
    "wrapped", [torch.tensor([[3, 4, 5]]), [torch.tensor([3, 4, 5])], [[3, 4, 5]]]
)
@pytest.mark.parametrize("order", [1, -1])
def test_lists_of_entries_are_padded_at_the_front(wrapped, order):
    samples = [item(3, 2, wrapped), item(2, 4, torch.tensor([6]))][::order]
    with pytest.raises(RuntimeError, match="each element in list of batch should be of equal size"):
        default_collate(samples)
    guard, report = guarded(default_collate)
    before = repr(samples)
    batch = guard(samples)
    assert repr(samples) == before
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    assert [entry.tolist()[::order] for entry in batch["input_ids"]] == [
        [[10, 10, 2, 2], [10, 10, 10, 10]],
        [[11, 11, 2, 2], [10, 10, 10, 10]],
        [[12, 12, 2, 2], [11, 11, 11, 11]],
    ]
    assert batch["attention_mask"].tolist()[::order] == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert batch["labels"].tolist()[::order] == [[3, 4, 5], [6, -100, -100]]
    assert ("collate.repeat_entries", "repeated entries in 'input_ids'") in findings(
        report, "warning"
    )
    assert findings(report, "fixed") == {("collate.pad_ragged", "")}


@pytest.mark.parametrize("wrap", [list, tuple, np.array, torch.tensor])
def test_the_structure_is_that_of_an_even_batch(wrap):
    def sample(ids, mask, labels):
        return {"input_ids": wrap(ids), "attention_mask": wrap(mask), "labels": wrap(labels)}

    long = sample([5, 6], [1, 1], [5, 6])
    batch = guarded(default_collate)[0]([long, sample([7], [1], [7])])
    assert repr(batch) == repr(default_collate([long, sample([7, 2], [1, 0], [7, -100])]))


def test_a_repeated_entry_is_not_trained_twice():
    samples = [{"labels": [torch.tensor([4])]}, {"labels": [torch.tensor([5]), torch.tensor([6])]}]
    batch = guarded(default_collate)[0](samples)
    assert [entry.tolist() for entry in batch["labels"]] == [[[-100], [5]], [[4], [6]]]


def aliased(samples):
    ids = stack(samples)
    return {"input_ids": ids, "labels": ids}


def all_ones(samples):
    ids = stack(samples)
    return {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}


def by_id(samples):
    ids = stack(samples)
    labels = ids.masked_fill(ids == 2, -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": (ids != 2).long()}


def labels_by_id(samples):
    ids = stack(samples)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 2, -100)}


def popping(samples):
    return aliased([{"input_ids": sample.pop("input_ids")} for sample in samples])


@pytest.mark.parametrize("collate", [aliased, all_ones, by_id, labels_by_id, popping])
def test_padding_is_neither_trained_on_nor_attended_to(collate):
    with pytest.raises(ValueError, match="expected sequence of length"):
        collate(ragged())
    guard, report = guarded(collate)
    batch = guard(ragged())
    assert batch["input_ids"].tolist() == [[5, 6, 7, 2], [8, 2, 2, 2]]
    assert batch["labels"].tolist() == LABELS
    assert batch["attention_mask"].tolist() == MASK
    assert not findings(report, "warning")


def test_padding_is_traced_through_a_shift_and_a_new_name():
    def collate(samples):
        tokens = stack(samples, "x")
        return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}

    batch = guarded(collate)[0]([{"x": [5, 0, 7, 2]}, {"x": [8, 2]}])
    assert batch["labels"].tolist() == [[0, 7, 2], [2, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_a_change_in_place_is_made_once():
    def collate(samples):
        return torch.stack([sample.mul_(2) for sample in samples])

    batch = guarded(collate, pad=0)[0]([torch.tensor([1, 2]), torch.tensor([3])])
    assert batch.tolist() == [[2, 4], [6, 0]]


def test_a_field_that_the_collator_handles_is_not_padded():
    def collate(samples):
        return {**aliased(samples), "patches": torch.cat([s["patches"] for s in samples])}

    samples = [
        {**sample, "patches": torch.ones(n, 2)} for sample, n in zip(ragged(), (1, 3), strict=True)
    ]
    guard, report = guarded(collate)
    assert guard(samples)["patches"].shape == (4, 2)
    assert not findings(report, "warning")


def test_padding_inside_a_joined_text_is_refused():
    def collate(samples):
        return aliased([{"input_ids": s["prompt_ids"] + s["answer"]} for s in samples])

    guard, report = guarded(collate)
    with pytest.raises(FixkitError, match="gap inside 'input_ids'"):
        guard([{"prompt_ids": [5], "answer": [6]}, {"prompt_ids": [5, 6], "answer": [8, 9]}])
    assert findings(report, "stopped") == {("collate", "")}


def test_labels_counted_from_the_end_are_refused():
    def collate(samples):
        batch = all_ones(samples)
        batch["labels"][:, :-1] = -100
        return batch

    with pytest.raises(FixkitError, match="other 'labels'"):
        guarded(collate)[0](ragged())


def test_labels_drawn_at_random_never_fall_on_padding():
    rng = random.Random(0)

    def collate(samples):
        batch = all_ones(samples)
        drawn = torch.tensor([[rng.random() < 0.5 for _ in range(4)] for _ in samples])
        batch["labels"][~drawn[:, : batch["labels"].shape[1]]] = -100
        return batch

    guard, _ = guarded(collate, pad=0)
    for _ in range(30):
        assert guard(ragged())["labels"][1, 2:].tolist() == [-100, -100]


def test_padding_without_a_mask_is_named_and_no_key_is_added():
    samples = [{"input_ids": torch.ones(n).long(), "audio": torch.ones(5 - n, 2)} for n in (1, 2)]
    guard, report = guarded(default_collate, model=Maskless())
    assert list(guard(samples)) == ["input_ids", "audio"]
    assert findings(report, "warning") == {
        ("collate.pad_ragged", "unmasked padding in 'audio'"),
        ("collate.pad_ragged", "unmasked padding in 'input_ids'"),
    }


def test_tuples_and_strings():
    samples = [(torch.tensor([5]), 0, ["a"]), (torch.tensor([6, 7]), 1, ["b", "c"])]
    ids, classes, words = guarded(default_collate)[0](samples)
    assert (ids.tolist(), classes.tolist()) == ([[5, 0], [6, 7]], [0, 1])
    assert words == [("a", "b"), ("", "c")]


@pytest.mark.parametrize("error", [KeyError("x"), ValueError("too short"), TypeError("no")])
def test_another_error_propagates_unchanged(error):
    calls = []

    def collate(samples):
        calls.append(samples)
        raise error

    with pytest.raises(type(error)) as caught:
        guarded(collate)[0](ragged())
    assert caught.value is error
    assert len(calls) == 1


def test_a_field_that_cannot_be_padded_is_named():
    with pytest.raises(FixkitError, match="Sample 1, key 'x'"):
        guarded(default_collate)[0]([{"x": torch.ones(2)}, {"x": torch.ones(2, 2)}])
    with pytest.raises(FixkitError, match="Sample 0, key 'x', is an empty list"):
        guarded(default_collate)[0]([{"x": []}, {"x": [torch.ones(2)]}])


@pytest.mark.parametrize("setting", ["pad_ragged", "repeat_entries"])
def test_a_setting_that_is_off_gives_the_collators_error_and_a_warning(setting):
    guard, report = guarded(default_collate, **{setting: False})
    with pytest.raises(RuntimeError, match="equal size"):
        guard([item(3, 2, [1]), item(2, 4, [1])])
    assert [(f.status, f.setting) for f in report.findings] == [("warning", f"collate.{setting}")]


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
def test_findings_come_back_from_workers():
    guard, report = guarded(default_collate)
    samples = [item(n, n + 1, torch.ones(n).long()) for n in (1, 2, 3, 4)]
    loader = DataLoader(samples, 2, collate_fn=pickle.loads(pickle.dumps(guard)), num_workers=1)
    assert [batch["input_ids"][-1].shape for batch in loader] == [(2, 3), (2, 5)]
    assert [found.status for found in report.findings].count("fixed") == 1


def test_an_eos_appended_after_our_padding_is_refused():
    def collate(samples):
        return all_ones([{"input_ids": [*sample["input_ids"], 2]} for sample in samples])

    with pytest.raises(FixkitError, match="gap inside"):
        guarded(collate)[0]([{"input_ids": [5]}, {"input_ids": [6, 7]}])
