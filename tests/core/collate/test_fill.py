"""Samples that will not stack, where the step is the user's own."""

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import fixkit
from fixkit import FixkitError
from fixkit.adapting import SplitBatch
from tests.core.collate.rescuing import outcomes, rescuing

TOKENS = {"input_ids": 2, "attention_mask": 0, "labels": -100}


def filling(collate_fn, fill, *, apart=False, **settings):
    return rescuing(collate_fn, {"collate": {"fill": fill, **settings}}, apart=apart)


def texts(*lengths):
    return [{"input_ids": torch.arange(5, 5 + length)} for length in lengths]


def aliased(samples):
    ids = torch.stack([sample["input_ids"] for sample in samples])
    return {"input_ids": ids, "labels": ids}


def test_without_a_way_the_run_stops_and_names_the_fields():
    samples = [{"x": torch.ones(n), "y": torch.ones(2), "z": {"w": [1] * n}} for n in (1, 2)]
    guard, report = rescuing(default_collate, apart=False)
    with pytest.raises(FixkitError, match=r"'x', 'z.w'\..*collate.fill") as caught:
        guard(samples)
    assert isinstance(caught.value.__cause__, RuntimeError)
    assert outcomes(report) == {("stopped", "none", "collate")}


def test_a_split_is_left_to_the_adapter_to_report():
    guard, report = rescuing(aliased)
    assert isinstance(guard(texts(1, 2)), SplitBatch)
    assert not outcomes(report)


@pytest.mark.parametrize("wrap", [list, tuple, np.array, torch.tensor])
def test_the_batch_is_that_of_samples_that_came_padded(wrap):
    def sample(*values):
        return dict(zip([*TOKENS, "Weight"], map(wrap, values), strict=True))

    long = sample([5, 6], [1, 1], [5, 6], [0.1, 0.2])
    samples = [long, sample([7], [1], [7], [0.3])]
    before = repr(samples)
    guard, report = filling(default_collate, {**TOKENS, "Weight": 0.0})
    expected = default_collate([long, sample([7, 2], [1, 0], [7, -100], [0.3, 0.0])])
    torch.testing.assert_close(guard(samples), expected, rtol=0, atol=0)
    assert repr(samples) == before
    assert outcomes(report) == {("fixed", "rescued", "collate.fill")}


@pytest.mark.parametrize("fill", [{0: 3, 1: -100}, {"0": 3, "1": -100}])
def test_positions_name_the_members_of_a_tuple(fill):
    samples = [(torch.ones(n).long(), torch.ones(n, dtype=torch.uint8), "a") for n in (1, 2)]
    ids, tags, names = filling(default_collate, fill)[0](samples)
    assert (ids.tolist(), tags.tolist()) == ([[1, 3], [1, 1]], [[1, -100], [1, 1]])
    assert list(names) == ["a", "a"]


def test_a_sample_that_is_one_array_is_position_0():
    batch = filling(default_collate, {0: -1})[0]([torch.ones(1, 2), torch.ones(2, 1)])
    assert batch.tolist() == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]


def test_a_list_with_an_entry_for_each_token_is_padded_at_its_end():
    def collate(samples):
        return {key: torch.tensor([sample[key] for sample in samples]) for key in samples[0]}

    samples = [{"input_ids": [5] * n, "boxes": [[1, 2]] * n} for n in (1, 2)]
    batch = filling(collate, {"input_ids": 0, "boxes": 9})[0](samples)
    assert batch["boxes"][0].tolist() == [[1, 2], [9, 9]]


def test_padding_does_not_leak_into_labels_that_the_collator_makes():
    with pytest.raises(FixkitError, match="'labels'"):
        filling(aliased, {"input_ids": 2})[0](texts(1, 2))
    guard, report = filling(aliased, {"input_ids": 2}, apart=True)
    assert isinstance(guard(texts(1, 2)), SplitBatch)
    assert outcomes(report) == {("warning", "none", "collate.fill")}
    batch = filling(aliased, TOKENS)[0](texts(1, 2))
    assert batch["labels"].tolist() == [[5, -100], [5, 6]]


def test_a_length_that_the_collator_counts_leaves_out_the_padding():
    def collate(samples):
        lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
        return {**default_collate(samples), "lengths": lengths}

    assert filling(collate, TOKENS)[0](texts(1, 3))["lengths"].tolist() == [1, 3]


def test_a_collator_that_numbers_the_samples_sees_them_all():
    def collate(samples):
        return {"x": aliased(samples)["input_ids"], "match": torch.arange(len(samples))}

    assert filling(collate, {"input_ids": 0})[0](texts(1, 3))["match"].tolist() == [0, 1]
    with pytest.raises(FixkitError, match="'input_ids'"):
        filling(collate, {"x": 0})[0](texts(1, 3))


def test_a_field_that_the_collator_handles_needs_no_fill():
    def collate(samples):
        patches = torch.cat([sample["patches"] for sample in samples])
        return {"input_ids": aliased(samples)["input_ids"], "patches": patches}

    samples = [{**text, "patches": torch.ones(len(text["input_ids"]), 2)} for text in texts(1, 3)]
    assert filling(collate, TOKENS)[0](samples)["patches"].shape == (4, 2)


def item(entries, size, labels):
    return {
        "entries": [torch.full((size,), 10 + entry) for entry in range(entries)],
        "labels": labels,
    }


@pytest.mark.parametrize("labels", [torch.tensor([[3, 4, 5]]), [torch.tensor([3, 4, 5])]])
def test_entries_are_repeated_only_if_the_user_asks(labels):
    samples, fill = [item(3, 2, labels), item(2, 4, torch.tensor([6]))], {"entries": 0, **TOKENS}
    assert isinstance(filling(default_collate, fill, apart=True)[0](samples), SplitBatch)
    with pytest.raises(FixkitError, match="repeat_entries"):
        filling(default_collate, fill)[0](samples)
    batch = filling(default_collate, fill, repeat_entries=True)[0](samples)
    assert [entry.tolist() for entry in batch["entries"]] == [
        [[10, 10, 0, 0], [10, 10, 10, 10]],
        [[11, 11, 0, 0], [10, 10, 10, 10]],
        [[12, 12, 0, 0], [11, 11, 11, 11]],
    ]
    assert batch["labels"].tolist() == [[3, 4, 5], [6, -100, -100]]


def test_a_repeated_entry_is_not_trained_twice():
    samples = [{"labels": [torch.tensor([4])]}, {"labels": [torch.tensor([5]), torch.tensor([6])]}]
    batch = filling(default_collate, TOKENS, repeat_entries=True)[0](samples)
    assert [entry.tolist() for entry in batch["labels"]] == [[[-100], [5]], [[4], [6]]]


def test_a_key_that_the_user_wrote_pads_the_fields_that_it_knows():
    config = {"collate": {"pad_ragged": True}}
    guard, report = rescuing(aliased, config, apart=False)
    batch = guard(texts(1, 2))
    assert batch["labels"].tolist() == [[5, -100], [5, 6]]
    assert batch["attention_mask"].tolist() == [[1, 0], [1, 1]]
    assert outcomes(report) == {("fixed", "rescued", "collate.pad_ragged")}
    samples = [{**text, "other": text["input_ids"]} for text in texts(1, 2)]
    with pytest.raises(FixkitError, match="'other'"):
        rescuing(default_collate, config, apart=False)[0](samples)


def test_labels_may_have_a_length_of_their_own():
    def pairs(*lengths):
        return [(torch.ones(a).long(), torch.ones(b).long()) for a, b in lengths]

    fill, by_chance = {0: 0, 1: -100}, pairs((4, 4), (3, 2))
    guard, _ = filling(default_collate, fill)
    with pytest.raises(FixkitError, match=r"Sample 1 .* '1', has 2 values for 3 tokens"):
        guard(by_chance)
    assert guard(pairs((4, 2), (3, 1)))[1].shape == (2, 2)
    assert guard(by_chance)[1].shape == (2, 4)
    assert filling(default_collate, fill, pad_ragged=True)[0](by_chance)[1].shape == (2, 4)
    assert isinstance(filling(default_collate, fill, apart=True)[0](by_chance), SplitBatch)


@pytest.mark.parametrize(
    "fill",
    [3, ["x"], {"x": "a"}, {"x": None}, {"x": float("nan")}, {-1: 0}, {"": 0}, {0: 1, "0": 1}],
)
def test_a_bad_fill_is_refused(fill):
    with pytest.raises(fixkit.ConfigError, match=r"collate\.fill"):
        fixkit.Session({"collate": {"fill": fill}})


def test_the_values_are_read_from_yaml_as_numbers(tmp_path):
    file = tmp_path / "fixkit.yaml"
    file.write_text("collate:\n  fill: {0: 3, labels: -100, scores: -1e4, flags: false}\n")
    expected = {"0": 3, "labels": -100, "scores": -10_000.0, "flags": False}
    assert fixkit.load_config(file).collate.fill == expected
