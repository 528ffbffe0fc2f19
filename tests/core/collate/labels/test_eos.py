import functools
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fixkit.fixes.collate.labels.repair import LabelRepair
from fixkit.fixes.collate.model_info import ModelInfo
from tests.core.collate.labels.helpers import EOS, X, changed, checked, outcomes, tokenizer, warned

PAD = EOS


def by_id(samples, prompt=0, mask="position"):
    """Pads with EOS and then masks every EOS, as many hand-written collators do."""
    sequences = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = pad_sequence(sequences, True, EOS)
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == PAD, X)}
    batch["labels"][:, :prompt] = X
    if mask == "position":
        own = [torch.tensor(s.get("attention_mask", [1] * len(s["input_ids"]))) for s in samples]
        batch["attention_mask"] = pad_sequence(own, True)
    elif mask == "id":
        batch["attention_mask"] = (ids != PAD).long()
    return batch


def texts(*sequences):
    return [{"input_ids": list(ids)} for ids in sequences]


@pytest.mark.parametrize("mask", ["position", "id", None])
def test_the_real_eos_is_restored_by_position(mask):
    samples = texts([5, 2, 6, 2], [7, 2], [8])
    assert EOS not in by_id(samples, mask=mask)["labels"]
    guard, report = checked(lambda samples: by_id(samples, mask=mask))
    batch = guard(samples)
    assert batch["labels"].tolist() == [[5, 2, 6, 2], [7, 2, X, X], [8, X, X, X]]
    if mask:
        assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]]
    assert outcomes(report) == changed("restore_eos")


def test_an_eos_in_the_prompt_stays_masked():
    guard, _ = checked(lambda samples: by_id(samples, prompt=3))
    assert guard(texts([2, 5, 2, 6, 2]))["labels"].tolist() == [[X, X, X, 6, 2]]


def test_samples_that_came_padded_keep_their_padding_masked():
    samples = [
        {"input_ids": [5, 2, 2, 2], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [5, 6, 2, 2], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [2, 2, 5, 2], "attention_mask": [0, 0, 1, 1]},
    ]
    assert checked(by_id)[0](samples)["labels"].tolist() == [
        [5, 2, X, X],
        [5, 6, X, X],
        [X, X, 5, 2],
    ]


def test_samples_that_came_padded_without_a_mask_get_a_warning():
    guard, report = checked(by_id)
    assert EOS not in guard(texts([5, 2, 2, 2], [5, 6, 7, 2]))["labels"]
    assert outcomes(report) == warned("restore_eos")


@pytest.mark.parametrize("own", [{"labels": [5, 6, X]}, {"assistant_masks": [1, 1, 0]}])
def test_what_a_sample_masks_itself_gets_a_warning(own):
    guard, report = checked(by_id)
    assert EOS not in guard([{"input_ids": [5, 6, 2], **own}])["labels"]
    assert outcomes(report) == warned("restore_eos")


def test_masked_lm_labels_are_left_alone():
    batch = {"input_ids": torch.tensor([[9, 6, 2]]), "labels": torch.tensor([[5, 6, X]])}
    assert checked(lambda _: batch, restore_eos=True)[0](texts([5, 6, 2])) is batch


def test_the_start_of_a_packed_sample_stays_masked():
    batch = {
        "input_ids": torch.tensor([[2, 5, 2, 6]]),
        "labels": torch.tensor([[X, 5, X, 6]]),
        "position_ids": torch.tensor([[0, 1, 0, 1]]),
    }
    assert checked(lambda _: batch, restore_eos=True)[0](texts([2, 5], [2, 6])) is batch


def test_shifted_labels():
    def shifted(samples):
        batch = by_id(samples, mask=None)
        return {"input_ids": batch["input_ids"][:, :-1], "labels": batch["labels"][:, 1:]}

    batch = checked(shifted)[0](texts([5, 6, 7, 2], [8, 9, 2], [8, 9]))
    assert batch["labels"].tolist() == [[6, 7, 2], [9, 2, X], [9, X, X]]


def test_a_collator_that_pads_its_samples_in_place():
    def in_place(samples):
        for sample in samples:
            sample["input_ids"] += [EOS] * (4 - len(sample["input_ids"]))
        return by_id(samples, mask=None)

    batch = checked(in_place)[0](texts([5, 2], [6, 7, 8]))
    assert batch["labels"].tolist() == [[5, 2, X, X], [6, 7, 8, X]]


def test_a_collator_that_appends_the_eos():
    guard, _ = checked(lambda samples: by_id(texts(*(s["input_ids"] + [EOS] for s in samples))))
    assert guard(texts([5], [6, 7]))["labels"].tolist() == [[5, 2, X], [6, 7, 2]]


def by_position(samples):
    """Keeps each sample's last token out of the labels, on purpose."""
    sequences = [torch.tensor(sample["input_ids"]) for sample in samples]
    labels = pad_sequence([torch.tensor([*ids[:-1], X]) for ids in sequences], True, X)
    mask = pad_sequence([torch.ones_like(ids) for ids in sequences], True)
    ids = pad_sequence(sequences, True, PAD)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def by_eos_id(samples):
    batch = by_id(samples)
    batch["labels"][batch["input_ids"] == EOS] = X
    return batch


def only_attends_by_id(samples):
    batch = by_position(samples)
    return {**batch, "attention_mask": batch["input_ids"].ne(PAD)}


def counts_its_labels(samples):
    batch = by_id(samples)
    return {**batch, "counts": (batch["labels"] != X).sum(1)}


def through_a_variable(samples, ignore_index=X):
    ids = pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], True, PAD)
    is_real = ids.ne(PAD)
    is_padding = ~is_real
    return {"input_ids": ids, "labels": torch.where(is_padding, ignore_index, ids)}


def in_a_list(samples):
    rows = [[*sample["input_ids"], PAD][:3] for sample in samples]
    labels = [[-100 if token == PAD else token for token in row] for row in rows]
    return {"input_ids": torch.tensor(rows), "labels": torch.tensor(labels)}


@pytest.mark.parametrize("collate", [through_a_variable, in_a_list])
def test_other_ways_to_mask_by_the_pad_id(collate):
    batch = checked(collate)[0](texts([5, 6, 2], [7, 2]))
    assert batch["labels"].tolist() == [[5, 6, 2], [7, 2, X]]


@pytest.mark.parametrize("collate", [by_position, by_eos_id, only_attends_by_id, counts_its_labels])
def test_an_eos_that_may_be_masked_on_purpose_is_restored_only_on_request(collate):
    samples = texts([5, 6, 2], [7, 2])
    guard, report = checked(collate)
    assert guard(samples)["labels"].tolist() == [[5, 6, X], [7, X, X]]
    assert outcomes(report) == warned("restore_eos")
    guard, report = checked(collate, restore_eos=True)
    for _ in range(10):
        assert guard(samples)["labels"].tolist() == [[5, 6, 2], [7, 2, X]]
    assert outcomes(report) == changed("restore_eos")


def test_with_another_pad_token_there_is_a_warning_at_most():
    guard, report = checked(by_id, facts={"tokenizer": tokenizer(pad=0)})
    assert EOS not in guard(texts([5, 2]))["labels"]
    assert not outcomes(report)
    assert EOS not in guard(texts([5, 2], [5, 6, 2]))["labels"]
    assert outcomes(report) == warned("restore_eos")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"restore_eos": False}, set()),
        ({"mode": "exact"}, warned("restore_eos")),
        ({"mode": "observe", "restore_eos": True}, warned("restore_eos")),
    ],
)
def test_the_key_and_the_modes_leave_the_labels(options, expected):
    guard, report = checked(by_id, **options)
    assert EOS not in guard(texts([5, 2]))["labels"]
    assert outcomes(report) == expected


@pytest.mark.parametrize("mask", ["position", "id", None])
def test_a_batch_gets_the_same_labels_whatever_came_before_it(mask):
    guard, _ = checked(functools.partial(by_id, mask=mask))
    for _ in range(10):
        guard(texts([5, 6], [7]))
    for each in (guard, pickle.loads(pickle.dumps(guard))):
        assert each(texts([5, 6, 2], [7, 2]))["labels"].tolist() == [[5, 6, 2], [7, 2, X]]


def test_a_model_that_learns_another_eos_is_left_alone():
    model = torch.nn.Embedding(32, 2)
    model.config = SimpleNamespace(eos_token_id=[EOS, 9])
    guard, report = checked(by_id, facts={"model": model})
    assert guard(texts([5, 9, 2]))["labels"].tolist() == [[5, 9, X]]
    assert not outcomes(report)


def test_the_eos_of_a_decoders_labels_is_restored():
    model = torch.nn.Embedding(32, 2)
    model.config = SimpleNamespace(is_encoder_decoder=True)

    def collate(samples):
        labels = torch.tensor([[7, 2, PAD]])
        return {"input_ids": torch.tensor([[5, 6]]), "labels": labels.masked_fill(labels == PAD, X)}

    batch = checked(collate, facts={"model": model})[0]([{"input_ids": [5, 6], "labels": [7, 2]}])
    assert batch["labels"].tolist() == [[7, 2, X]]


def test_a_fault_in_the_checks_leaves_the_batch(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr("fixkit.fixes.collate.labels.eos._matrix", None)
    guard, report = checked(by_id)
    assert guard(texts([5, 2]))["labels"].tolist() == [[5, X]]
    assert [f.topic.split(":")[0] for f in report.findings if f.status == "warning"] == ["fault"]


def test_the_fast_path_agrees_with_the_general_one():
    rng = random.Random(0)
    for _ in range(300):
        samples = texts(*(rng.choices([2, 5, 6], k=rng.randint(1, 5)) for _ in range(2)))
        for sample in samples if rng.random() < 0.5 else ():
            kept = rng.randint(1, len(sample["input_ids"]))
            sample["attention_mask"] = [int(at < kept) for at in range(len(sample["input_ids"]))]
        batch = by_id(samples, mask=rng.choice(["position", "id"]))
        repair = LabelRepair(ModelInfo(EOS, frozenset({EOS})), lambda finding: None, by_id)
        other = [{**sample, "source": "web"} for sample in samples]
        torch.testing.assert_close(repair(batch, samples, None), repair(batch, other, None))
