import copy
import pickle
import random
import warnings
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from fixkit import Collator, FixkitError
from tests.core.collate.helpers import Bag, Maskless, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:fixkit.*is a guess")


def listed(batch):
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()}


def test_each_field_gets_its_own_pad_value_and_scalars_are_left_alone():
    samples = [
        {"input_ids": [5, 6, 2], "labels": [5, 6, 2], "label": 1, "weight": 0.5, "id": "a"},
        {"input_ids": [7, 2], "labels": [7, 2], "label": 0, "weight": 2, "id": "b"},
    ]
    with pytest.raises(RuntimeError, match="equal size"):
        default_collate(samples)
    assert listed(Collator(tokenizer())(samples)) == {
        "input_ids": [[5, 6, 2], [7, 2, 2]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[5, 6, 2], [7, 2, -100]],
        "label": [1, 0],
        "weight": [0.5, 2.0],
        "id": ["a", "b"],
    }


def test_labels_are_aligned_with_inputs_that_came_padded():
    samples = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [3, 4]},
        {"input_ids": [7, 0, 0], "attention_mask": [1, 0, 0], "labels": [1]},
    ]
    assert Collator()(samples)["labels"].tolist() == [[-100, 3, 4], [1, -100, -100]]


def test_a_tokenizer_without_pad_is_left_unchanged():
    without = tokenizer(pad=None)
    assert Collator(without)([[5], [6, 7]])["input_ids"].tolist() == [[5, 2], [6, 7]]
    assert without == tokenizer(pad=None)


def test_left_padding_applies_to_every_per_token_field():
    samples = [
        {"input_ids": [5, 6], "labels": [5, 6], "boxes": [(1, 2), (3, 4)], "other": [1, 2, 3]},
        {"input_ids": [7, 8, 9], "labels": [7, 8, 9], "boxes": [(5, 6)] * 3, "other": [4]},
    ]
    with pytest.warns(UserWarning, match="pass model="):
        batch = listed(Collator(tokenizer(side="left"))(samples))
    assert batch["input_ids"] == [[2, 5, 6], [7, 8, 9]]
    assert batch["position_ids"] == [[0, 0, 1], [0, 1, 2]]
    assert batch["labels"] == [[-100, -100, 6], [7, 8, 9]]
    assert batch["boxes"][0] == [[0, 0], [1, 2], [3, 4]]
    assert batch["other"] == [[1, 2, 3], [4, 0, 0]]


def test_left_padding_keeps_the_first_tag():
    samples = [{"input_ids": [5], "labels": [1]}, {"input_ids": [7, 8], "labels": [0, 1]}]
    batch = Collator(tokenizer(side="left"), model=Bag())(samples)
    assert batch["labels"].tolist() == [[-100, 1], [0, 1]]


def test_records_nest():
    Pair = namedtuple("Pair", "ids score")
    samples = [
        {"turns": [{"ids": [5], "by": "a"}, {"ids": [6, 7], "by": "b"}], "best": Pair([1], 2)},
        {"turns": [], "best": Pair([3, 4], 5)},
    ]
    batch = Collator()(samples)
    assert batch["turns"]["ids"].tolist() == [[[5, 0], [6, 7]], [[0, 0], [0, 0]]]
    assert batch["turns"]["ids_mask"].sum() == 3
    assert batch["turns"]["by"] == [["a", "b"], []]
    assert batch["best"]["score"].tolist() == [2, 5]


def test_samples_without_keys():
    assert set(Collator()([torch.tensor([1]), torch.tensor([2, 3])])) == {
        "input_ids",
        "attention_mask",
    }
    assert listed(Collator()([([1], 0), ([2, 3], 1)])) == {
        "0": [[1, 0], [2, 3]],
        "0_mask": [[True, False], [True, True]],
        "1": [0, 1],
    }
    assert Collator()(["a", "b"]) == {"text": ["a", "b"]}


def test_extra_brackets_are_dropped():
    batch = Collator()([{"labels": [[1, 2]]}, {"labels": torch.tensor([3])}])
    assert batch["labels"].tolist() == [[1, 2], [3, -100]]


def test_dtypes():
    def sample(n):
        return {
            "input_ids": np.arange(n, dtype=np.uint16)[::-1],
            "labels": torch.ones(n, dtype=torch.uint8),
            "half": torch.ones(n, dtype=torch.bfloat16),
            "double": np.ones(n),
            "plain": [0.5] * n,
            "flags": [True] * n,
            "spans": [3] * n,
        }

    batch = Collator(fill={"spans": -1})([sample(0), sample(2)])
    assert [batch[key].dtype for key in sample(0)] == [
        *(torch.long, torch.long, torch.bfloat16, torch.float64),
        *(torch.float32, torch.bool, torch.long),
    ]
    assert batch["labels"][0].tolist() == [-100, -100]
    assert batch["spans"][0].tolist() == [-1, -1]


def test_only_keys_that_forward_names_are_added():
    samples = [
        {"input_ids": [5], "label": 0, "x": [1, 2]},
        {"input_ids": [6, 7], "label": 1, "x": [3]},
    ]
    with pytest.warns(UserWarning, match="'x' is padded"):
        batch = Collator(model=torch.nn.DataParallel(Bag()))(samples)
    assert set(batch) == {"input_ids", "attention_mask", "labels", "x"}


def test_a_model_that_ignores_the_mask_is_named_once():
    collator = Collator(model=Maskless())
    with pytest.warns(UserWarning, match="input_ids"):
        assert set(collator([[5], [6, 7]])) == {"input_ids"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        collator([[5], [6, 7]])


def test_a_pad_value_that_is_a_guess_is_named():
    samples = [([1], [0.5]), ([2, 3], [0.5, 1.0])]
    with pytest.warns(UserWarning, match=r"'1' is padded with 0.*fill="):
        assert Collator(fill={0: 9})(samples)["0"].tolist() == [[1, 9], [2, 3]]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Collator(fill={0: 9, "1": -1})(samples)["1"][0].tolist() == [0.5, -1]


def test_the_model_is_neither_kept_nor_disturbed():
    model = Bag()
    state = torch.get_rng_state()
    collator = Collator(tokenizer(side="left"), model=model)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    alive = weakref.ref(model)
    del model
    assert alive() is None
    again = pickle.loads(pickle.dumps(collator))
    assert again([[5], [6, 7]])["input_ids"].tolist() == [[2, 5], [6, 7]]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "batch is empty"),
        ({"a": 1}, "list of samples"),
        ([{"a": 1, "b": 2}, {"a": 1}], "Sample 1 lacks the key 'b'"),
        ([{"a": 1}, {"a": 1, "b": 2}], "Sample 1 has the key 'b'"),
        ([{}, {"a": 1}], "Sample 1 has the key 'a'"),
        ([{"a": [{"b": 1}]}, {"a": [{"c": 1}]}], "Sample 1 lacks the key 'a.b'"),
        ([{"a": 1}, {"a": "x"}], "Sample 1, key 'a'"),
        ([{"a": "x"}, {"a": [1]}], "Sample 1, key 'a'"),
        ([{"a": [1]}, {"a": None}], "Sample 1, key 'a', holds None"),
        ([{"a": [1]}, {"a": [1, None]}], "Sample 1, key 'a', holds None"),
        ([{"a": [1]}, {"a": [1, [2]]}], "Sample 1, key 'a'"),
        ([{"a": [1]}, {"a": 1}], "Sample 1, key 'a'"),
        ([{"a": 1}, {"a": [1]}], "Sample 1, key 'a'"),
        ([{"a": [1]}, {"a": torch.ones(2, 2)}], "Sample 1, key 'a'"),
        ([{"a": {"b": 1}}, {"a": 3}], "Sample 1, key 'a'"),
        ([{"a": [2**70]}], "Sample 0, key 'a'.*64 bits"),
        ([{"a": 1}, None], "Sample 1 holds None"),
        ([[1], {"a": 1}], "Sample 1 holds"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], "Sample 0, key 'attention_mask'"),
    ],
)
def test_bad_input_is_named(samples, message):
    with pytest.raises(FixkitError, match=message):
        Collator()(samples)


def nested(rng, axes):
    """Return random ragged numbers, and the same in a random mix of containers."""
    if axes == 0:
        number = rng.choice([-100, 0, 1, 2, 9])
        return number, number
    if rng.random() < 0.3:
        array = np.random.default_rng(rng.getrandbits(32)).integers(
            0, 4, [rng.randint(1, 3) for _ in range(axes)]
        )
        return array.tolist(), rng.choice([np.array, torch.tensor])(array)
    pairs = [nested(rng, axes - 1) for _ in range(rng.randint(0, 3))]
    return [plain for plain, _ in pairs], rng.choice([list, tuple])(held for _, held in pairs)


def unpadded(batch, key, mask_key, left):
    field = batch[key]
    if f"{key}_lengths" in batch:
        lengths = batch[f"{key}_lengths"]
        lengths = lengths if isinstance(lengths, list) else [lengths]

        def cut(index):
            if len(index) == field.ndim:
                return field[index].item()
            size, width = lengths[len(index) - 1][index], field.shape[len(index)]
            kept = range(width - size, width) if left else range(size)
            return [cut((*index, at)) for at in kept]

        return [cut((at,)) for at in range(len(field))]

    def keep(values, mask):
        if values.ndim == 0:
            return values.item()
        whole = not batch[mask_key].numel() or batch[mask_key].all()
        return [keep(v, m) for v, m in zip(values, mask, strict=True) if m.any() or whole]

    return field.tolist() if field.ndim == 1 else list(map(keep, field, batch[mask_key]))


@pytest.mark.filterwarnings("ignore:fixkit")
@pytest.mark.parametrize("side", ["right", "left"])
def test_unpadding_returns_every_sample(side):
    for seed in range(300):
        rng = random.Random(seed)
        axes = rng.randint(0, 4)
        plain, samples = [], []
        for size in rng.sample(range(5, 12), rng.randint(1, 4)):
            ids = [rng.randint(0, 4) for _ in range(size)]
            numbers, held = nested(rng, axes)
            shared = {"input_ids": ids, "labels": [-100, *ids[1:]], "words": [["w"] * size, []]}
            plain.append({**copy.deepcopy(shared), "deep": numbers})
            samples.append({**shared, "deep": held})
        before = repr(samples)
        batch = Collator(tokenizer(side=side))(samples)
        assert repr(samples) == before
        assert batch["words"] == [sample["words"] for sample in plain]
        for key, mask in [("input_ids", "attention_mask"), ("labels", "attention_mask")]:
            assert unpadded(batch, key, mask, side == "left") == [
                sample[key] for sample in plain
            ], seed
        assert unpadded(batch, "deep", "deep_mask", False) == [
            sample["deep"] for sample in plain
        ], seed


def test_lengths_tell_what_a_mask_cannot():
    samples = [
        {"input_ids": [5, 0], "attention_mask": [1, 0], "labels": [-100]},
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [1, 2, 3, 4]},
    ]
    batch = Collator()(samples)
    assert batch["input_ids_lengths"].tolist() == [2, 3]
    assert batch["labels_lengths"].tolist() == [1, 4]


def test_the_fast_path_gives_what_the_general_path_gives():
    for seed in range(100):
        rng = random.Random(seed)
        keys = ["input_ids", *rng.sample(["attention_mask", "labels", "token_type_ids"], seed % 4)]
        wrap = rng.choice([list, np.array, torch.tensor])
        samples = []
        for _ in range(rng.randint(1, 3)):
            size = rng.randint(1, 5)
            sample = {
                "input_ids": rng.choices(range(9), k=size),
                "attention_mask": rng.choices([0, 1], [1, 20], k=size),
                "labels": rng.choices([-100, 3], [1, 9], k=size + seed % 3),
                "token_type_ids": [1] * size,
            }
            samples.append({key: wrap(sample[key]) for key in keys})
        general = Collator(tokenizer(), fill={"unused": 0})(samples)
        torch.testing.assert_close(Collator(tokenizer())(samples), general, rtol=0, atol=0)
