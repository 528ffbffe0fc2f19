"""If Lightning no longer has a fault, drop its reproduction, patch and row in upstreaming.md."""

import functools
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.strategies import Strategy, model_parallel
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader

from examples.reproductions import in_lightning
from examples.reproductions.in_lightning import LanguageModel, fit, patched
from fixkit_lightning import factory
from tests import reproductions
from tests.reproductions import assert_close, gpt2, one_at_a_time, ragged, weights_after


class Module(L.LightningModule):
    """Trains on the model's own loss, or on ``loss(logits, labels)``."""

    def __init__(self, loss=None):
        super().__init__()
        self.model, self.loss = gpt2(), loss

    def training_step(self, batch):
        if self.loss is None:
            return {"loss": self.model(**batch).loss}
        return self.loss(self.model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class TestReproductions(reproductions.Reproductions):
    script, section, package = in_lightning, "Lightning", "lightning"

    def patch_classes(self):
        return mock.patch.object(factory, "_launched", True)

    @pytest.mark.parametrize("place", ["loop", "strategy"])
    def test_fixkit_leaves_microbatches_that_are_weighted_after_the_step(self, place):
        samples, shares = ragged([16] * 3, [1, 14, 8]), iter([15 / 25, 2 / 25, 8 / 25])
        result, backward = ClosureResult.from_training_step_output, Strategy.backward
        owner, name, weighted = {
            "loop": (
                ClosureResult,
                result.__name__,
                lambda output, _: result(output, 1 / next(shares)),
            ),
            "strategy": (
                Strategy,
                "backward",
                lambda self, loss, *args: backward(self, loss * 3 * next(shares), *args),
            ),
        }[place]
        run = functools.partial(fit, Module(), DataLoader(samples), accumulate_grad_batches=3)
        with mock.patch.object(owner, name, weighted), self.with_fixkit() as findings:
            actual = weights_after(run)
        assert {found.status for found in findings} == {"not_needed"}
        assert_close(actual, one_at_a_time(gpt2(), samples))


def reshaped(logits, labels, **options):
    flat = logits.contiguous().view(-1, logits.size(-1))
    return F.cross_entropy(flat, labels.flatten(), **options)


def changed_in_place(logits, labels):
    logits[..., :2] = -30
    return reshaped(logits, labels)


LOSSES = {
    "the model's own": (None, True),
    "reshaped": (reshaped, True),
    "masked": (lambda x, y: torch.nn.CrossEntropyLoss()(x[y != -100], y[y != -100]), True),
    "smoothed": (functools.partial(reshaped, label_smoothing=0.1), False),
    "transposed": (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), False),
    "with a penalty": (lambda x, y: reshaped(x, y) + x.logsumexp(-1).square().mean(), False),
    "changed in place": (changed_in_place, False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_patch_keeps_the_weights(name):
    loss, is_chunked = LOSSES[name]

    def run():
        fit(Module(loss), DataLoader(ragged([120] * 4, [1, 9, 120, 3]), 4))

    with reproductions.largest_saved() as sizes:
        actual = weights_after(run, patched("loss"))
    assert (max(sizes) < 300 * 512) == is_chunked
    assert_close(actual, weights_after(run))


def test_the_precision_patch_leaves_a_run_with_no_scaler():
    with patched("precision"):
        fit(model := LanguageModel().half(), DataLoader(ragged([8, 8]), 2))
    assert model.lm_head.weight.dtype == torch.float16


def test_the_init_patch_keeps_tied_weights():
    with torch.device("meta"):
        model = Module()
    with patched("init"):
        model.load_state_dict(Module().state_dict())
    loader = DataLoader(ragged([9, 9]), 2)
    actual, expected = (weights_after(lambda m=m: fit(m, loader)) for m in (model, Module()))
    assert torch.equal(actual, expected)


def test_the_init_patch_initialises_only_what_was_not_loaded():
    with torch.device("meta"):
        model = LanguageModel()
    with patched("init"):
        model.load_state_dict({"embed.weight": torch.ones(512, 16)}, strict=False)
        model_parallel._materialize_distributed_module(model, torch.device("cpu"))
    assert model.embed.weight.eq(1).all()
    assert 0 < model.lm_head.weight.abs().max() <= 0.25


def test_the_tokenizer_patch_trains_on_eos_and_not_on_padding():
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}, unk_token="w0"))
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2")
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    texts = [[5, 6, 2, 7, 8, 2], [9, 10, 2]]
    loader = DataLoader([{"input_ids": ids} for ids in texts], 2, collate_fn=collator)
    samples = [dict.fromkeys(("input_ids", "labels"), torch.tensor(ids)) for ids in texts]
    actual = weights_after(lambda: fit(Module(), loader), patched("tokenizer"))
    assert_close(actual, one_at_a_time(gpt2(), samples))


def test_the_collate_patch_equals_the_samples_one_at_a_time():
    samples = ragged([9, 4, 17], [3, 1, 5])
    actual = weights_after(lambda: fit(Module(), DataLoader(samples, 3)), patched("collate"))
    assert_close(actual, one_at_a_time(gpt2(), samples))


@pytest.mark.parametrize("loss", [None, LOSSES["smoothed"][0]], ids=["own", "smoothed"])
def test_the_accumulation_patch_equals_one_batch_in_every_update(loss):
    samples = ragged([16] * 5, [16, 0, 12, 3, 15])  # The second update is short.

    def run(size):
        fit(Module(loss), DataLoader(samples, size), max_steps=2, accumulate_grad_batches=3 // size)

    actual = weights_after(lambda: run(1), patched("accumulation"))
    assert_close(actual, weights_after(lambda: run(3)))


def test_the_health_patch_stops_a_run_that_diverges_and_not_a_batch_with_no_labels():
    with patched("health"):
        fit(LanguageModel(), DataLoader(ragged([8] * 3, [8] * 3)), max_steps=3)
        with pytest.raises(FloatingPointError):
            fit(LanguageModel(float("inf")), DataLoader(ragged([8] * 3)), max_steps=3)
