"""Microbatches of nested and ragged batches hold the right samples."""

import pytest
import torch
from composer import ComposerModel, DataSpec
from torch.testing import assert_close
from torch.utils.data import default_collate
from transformers import BatchEncoding

import fixkit
from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, samples
from tests.composer_plugin import shims
from tests.composer_plugin.driver import loader, outcome_of, reported, trainer_for, wrap

PADDED = {**CHUNKED, "collate": {"fill": {"input_ids": 0}, "repeat_entries": True}}


class Recorder(ComposerModel):
    """Keeps each microbatch. One of more than ``most`` samples runs out of memory."""

    def __init__(self, most=None):
        super().__init__()
        self.weight, self.most, self.seen = torch.nn.Parameter(torch.ones(())), most, []

    def forward(self, batch):
        numbers = batch["number"] if isinstance(batch, dict) else batch[0]
        if self.most and len(numbers) > self.most:
            raise RuntimeError("CUDA out of memory")
        self.seen.append(batch)
        return (self.weight * numbers).mean()

    def loss(self, outputs, batch):
        return outputs

    def eval_forward(self, batch, outputs=None):
        return self(batch)


def with_lists(counts, width=None):
    """Samples with lists of ``counts`` tensors, each filled with its sample's number."""
    return [
        {
            "number": row,
            "input_ids": [torch.full((width or 2 + row % 3,), row) for _ in range(count)],
            "name": f"row {row}",
        }
        for row, count in enumerate(counts)
    ]


def microbatches(rows, collate_fn, config=PADDED, size=3, batch_size=4, model=None, **arguments):
    model = model or Recorder()
    trainer = trainer_for(model, config, device_train_microbatch_size=size, **arguments)
    trainer.fit(train_dataloader=loader(rows, collate_fn, batch_size), duration="1ep")
    assert trainer.state.timestamp.sample.value == len(rows)
    return model.seen, outcome_of(trainer)


def assert_samples_stay_together(seen, numbers):
    assert [batch["number"].tolist() for batch in seen] == numbers
    for batch in seen:
        assert batch["name"] == [f"row {row}" for row in batch["number"]]
        for entry in batch["input_ids"]:
            assert entry[:, 0].tolist() == batch["number"].tolist()


def test_padded_transposed_lists_are_split_by_sample():
    rows = with_lists([2, 3, 1, 2, 4, 1, 2, 2])  # The second batch has lists as long as the batch.
    with pytest.raises(RuntimeError, match="equal size"):
        microbatches(rows, None, None)
    seen, outcome = microbatches(rows, None)
    assert_samples_stay_together(seen, [[0, 1, 2], [3], [4, 5, 6], [7]])
    assert [len(batch["input_ids"]) for batch in seen] == [3, 3, 4, 4]
    assert "nested batches" in reported(outcome.report, "fixed")


@pytest.mark.parametrize("config", [None, {"collate": False, "report": False}])
def test_composer_alone_cannot_count_transposed_lists(config):
    with pytest.raises(NotImplementedError, match="Cannot determine the batch size"):
        microbatches(with_lists([2] * 4, width=5), None, config)


def test_observe_leaves_composers_error_and_exact_rescues():
    rows = with_lists([2] * 4, width=5)
    with pytest.raises(NotImplementedError, match="Cannot determine the batch size"):
        microbatches(rows, None, {"mode": "observe", "report": False})
    seen, outcome = microbatches(rows, None, {"mode": "exact", "report": False})
    assert_samples_stay_together(seen, [[0, 1, 2], [3]])
    assert [f.effect for f in outcome.report.findings if f.status == "fixed"] == ["rescued"]


def test_an_unknown_collator_is_read_by_its_shapes():
    def own(rows):
        return default_collate(rows)

    seen, outcome = microbatches(with_lists([2] * 4 + [4] * 4, width=5), own)
    assert_samples_stay_together(seen, [[0, 1, 2], [3], [4, 5, 6], [7]])
    assert outcome.statuses("collate") == {"fixed"}
    _, outcome = microbatches(with_lists([4] * 4, width=5), own)
    assert "ambiguous list input_ids" in reported(outcome.report, "warning")


@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("wrapped", [False, True], ids=["itself", "called by another"])
def test_the_collators_masks_lengths_records_and_strings_are_split_by_sample(batch_size, wrapped):
    rows = [
        {
            "number": row,
            "spans": [[row] * (row + 1), [], [row]][: 2 + row % 2],
            "words": ["a"] * (row + 1),
            "source": {"page": [row] * (4 - row), "title": str(row)},
            "note": None,
        }
        for row in range(4)
    ]
    collator = fixkit.Collator()
    collate = (lambda rows: collator(rows)) if wrapped else collator
    with pytest.raises(ValueError, match="Unable to determine the batch size"):
        microbatches(rows, collate, None)
    seen, _ = microbatches(rows, collate, size=1, batch_size=batch_size)
    assert len(seen) == 4
    for row, batch in zip(rows, seen, strict=True):
        counts, lengths = batch["spans_lengths"]
        assert counts.tolist() == [len(row["spans"])]
        assert lengths[0, : counts[0]].tolist() == [len(span) for span in row["spans"]]
        assert batch["spans"][batch["spans_mask"]].tolist() == [row["number"]] * int(lengths.sum())
        source = batch["source"]
        assert source["page"][source["page_mask"]].tolist() == row["source"]["page"]
        assert (source["title"], batch["words"]) == ([row["source"]["title"]], [row["words"]])
        assert batch["note"] is None


def test_tuples_with_transposed_lists_are_split_by_sample():
    rows = [(row["number"], row["input_ids"]) for row in with_lists([2, 3, 1, 2])]
    seen, _ = microbatches(
        rows, None, {**CHUNKED, "collate": {**PADDED["collate"], "fill": {1: 0}}}
    )
    assert [[entry[:, 0].tolist() for entry in batch[1]] for batch in seen] == [
        [[0, 1, 2]] * 3,
        [[3]] * 3,
    ]


def test_a_batch_encoding_inside_a_transposed_list_is_split_by_sample():
    class Turns(Recorder):
        def forward(self, batch):
            self.seen.append([turn["ids"][:, 0].tolist() for turn in batch["turns"]])
            return self.weight * 1

    rows = [{"turns": [BatchEncoding({"ids": torch.full((5,), n)})] * 2} for n in range(4)]
    seen, _ = microbatches(rows, None, model=Turns())
    assert seen == [[[0, 1, 2]] * 2, [[3]] * 2]


def test_a_list_with_one_tensor_a_sample_is_split_as_without_fixkit():
    def boxes(rows):
        return {"number": torch.tensor(rows), "boxes": [torch.ones(row + 1, 4) for row in rows]}

    (unpatched, _), (fixed, outcome) = (microbatches(range(8), boxes, c) for c in (None, CHUNKED))
    assert_close(fixed, unpatched)
    assert outcome.statuses("collate") == {"not_needed"}


def test_the_users_own_split_stays():
    model, spec = (
        Recorder(),
        DataSpec(loader(with_lists([2] * 4), None), split_batch=lambda b, _: [b]),
    )
    trainer = trainer_for(model, PADDED, device_train_microbatch_size=1)
    trainer.fit(train_dataloader=spec, duration="1ep")
    assert_samples_stay_together(model.seen, [[0, 1, 2, 3]])


def test_eval_and_predict_count_transposed_lists_too():
    model, rows = Recorder(), with_lists([2, 3, 1, 2])
    trainer = trainer_for(model, PADDED)
    trainer.eval(loader(rows, None))
    trainer.predict(loader(rows, None))
    assert_samples_stay_together(model.seen, [[0, 1, 2, 3]] * 2)
    assert trainer.state.eval_timestamp.sample.value == 4
    assert trainer.state.predict_timestamp.sample.value == 4


def test_auto_microbatching_splits_transposed_lists():
    """Shims: ``PosingAsGPU``, and a model that raises CUDA's error."""
    arguments = {"device": shims.PosingAsGPU(), "precision": "fp32", "model": Recorder(most=2)}
    seen, _ = microbatches(with_lists([2, 3, 1, 2]), None, size="auto", **arguments)
    assert_samples_stay_together(seen, [[0, 1], [2, 3]])


@pytest.mark.slow
def test_the_collator_trains_a_transformers_model_from_persistent_workers():
    rows, model = samples.rows(ragged=True), samples.llama()
    collator = fixkit.Collator(samples.tokenizer(), model=model)
    workers = {"num_workers": 1, "persistent_workers": True}
    trainer = trainer_for(
        wrap(model),
        CHUNKED,
        train_dataloader=loader([{**row, "name": "x"} for row in rows], collator, **workers),
        eval_dataloader=loader(rows, **workers),
        device_train_microbatch_size=3,
        max_duration="1ep",
    )
    trainer.fit()
    outcome = outcome_of(trainer)
    assert_same_weights(outcome, plain_loop(Job(rows=rows)))
    assert outcome.statuses("collate") == {"fixed"}
