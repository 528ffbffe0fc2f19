from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.core.collate.helpers import EOS, Bag, findings, guarded

X = -100


def by_id(samples, prompt=0, mask="position"):
    """Pads with EOS and then masks every EOS, as many hand-written collators do."""
    sequences = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = pad_sequence(sequences, True, EOS)
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == EOS, X)}
    batch["labels"][:, :prompt] = X
    if mask == "position":
        own = [torch.tensor(s.get("attention_mask", [1] * len(s["input_ids"]))) for s in samples]
        batch["attention_mask"] = pad_sequence(own, True)
    elif mask == "id":
        batch["attention_mask"] = (ids != EOS).long()
    return batch


def texts(*sequences):
    return [{"input_ids": list(ids)} for ids in sequences]


@pytest.mark.parametrize("mask", ["position", "id", None])
def test_the_real_eos_is_restored_by_position(mask):
    samples = texts([5, 2, 6, 2], [7, 2], [8])
    assert EOS not in by_id(samples, mask=mask)["labels"]
    guard, report = guarded(lambda samples: by_id(samples, mask=mask))
    batch = guard(samples)
    assert batch["labels"].tolist() == [[5, 2, 6, 2], [7, 2, X, X], [8, X, X, X]]
    if mask:
        assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]]
    assert [(f.status, f.setting) for f in report.findings] == [("fixed", "collate.restore_eos")]


def test_an_eos_in_the_prompt_stays_masked():
    guard, _ = guarded(lambda samples: by_id(samples, prompt=3))
    assert guard(texts([2, 5, 2, 6, 2]))["labels"].tolist() == [[X, X, X, 6, 2]]


def test_samples_that_came_padded_keep_their_padding_masked():
    samples = [
        {"input_ids": [5, 2, 2, 2], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [5, 6, 2, 2], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [2, 2, 5, 2], "attention_mask": [0, 0, 1, 1]},
    ]
    assert guarded(by_id)[0](samples)["labels"].tolist() == [
        [5, 2, X, X],
        [5, 6, X, X],
        [X, X, 5, 2],
    ]


def test_samples_that_came_padded_without_a_mask_get_a_warning():
    guard, report = guarded(by_id)
    assert EOS not in guard(texts([5, 2, 2, 2], [5, 6, 7, 2]))["labels"]
    assert findings(report, "warning") == {("collate.restore_eos", "ambiguous eos")}


@pytest.mark.parametrize("own", [{"labels": [5, 6, X]}, {"assistant_masks": [1, 1, 0]}])
def test_what_a_sample_masks_itself_gets_a_warning(own):
    guard, report = guarded(by_id)
    assert EOS not in guard([{"input_ids": [5, 6, 2], **own}])["labels"]
    assert findings(report, "warning") == {("collate.restore_eos", "eos masked by the samples")}


def test_masked_lm_labels_are_left_alone():
    batch = {"input_ids": torch.tensor([[9, 6, 2]]), "labels": torch.tensor([[5, 6, X]])}
    assert guarded(lambda _: batch)[0](texts([5, 6, 2])) is batch


def test_the_start_of_a_packed_sample_stays_masked():
    batch = {
        "input_ids": torch.tensor([[2, 5, 2, 6]]),
        "labels": torch.tensor([[X, 5, X, 6]]),
        "position_ids": torch.tensor([[0, 1, 0, 1]]),
    }
    assert guarded(lambda _: batch)[0](texts([2, 5], [2, 6])) is batch


def test_shifted_labels():
    def shifted(samples):
        batch = by_id(samples, mask=None)
        return {"input_ids": batch["input_ids"][:, :-1], "labels": batch["labels"][:, 1:]}

    batch = guarded(shifted)[0](texts([5, 6, 7, 2], [8, 9, 2], [8, 9]))
    assert batch["labels"].tolist() == [[6, 7, 2], [9, 2, X], [9, X, X]]


def test_a_collator_that_pads_its_samples_in_place():
    def in_place(samples):
        for sample in samples:
            sample["input_ids"] += [EOS] * (4 - len(sample["input_ids"]))
        return by_id(samples, mask=None)

    batch = guarded(in_place)[0](texts([5, 2], [6, 7, 8]))
    assert batch["labels"].tolist() == [[5, 2, X, X], [6, 7, 8, X]]


def test_a_collator_that_appends_the_eos():
    guard, _ = guarded(lambda samples: by_id(texts(*(s["input_ids"] + [EOS] for s in samples))))
    assert guard(texts([5], [6, 7]))["labels"].tolist() == [[5, 2, X], [6, 7, 2]]


def test_with_another_pad_token_only_a_collator_that_pads_with_eos_is_corrected():
    guard, _ = guarded(by_id, pad=0)
    assert guard(texts([5, 2]))["labels"].tolist() == [[5, X]]
    assert guard(texts([5, 2], [5, 6, 2]))["labels"].tolist() == [[5, 2, X], [5, 6, 2]]


def test_turned_off_the_labels_are_unchanged_and_there_is_a_warning():
    guard, report = guarded(by_id, restore_eos=False)
    assert EOS not in guard(texts([5, 2]))["labels"]
    assert findings(report, "warning") == {("collate.restore_eos", "")}


def test_the_eos_of_a_decoders_labels_is_restored():
    model = Bag()
    model.config = SimpleNamespace(is_encoder_decoder=True)

    def collate(samples):
        return {"input_ids": torch.tensor([[5, 6]]), "labels": torch.tensor([[7, X, X]])}

    batch = guarded(collate, model=model)[0]([{"input_ids": [5, 6], "labels": [7, 2]}])
    assert batch["labels"].tolist() == [[7, 2, X]]
