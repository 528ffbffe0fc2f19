"""If Composer no longer has a fault, drop its reproduction, patch and row in upstreaming.md."""

import contextlib
import functools
from unittest import mock

import peft
import pytest
import torch
import transformers
from composer import DataSpec, Trainer
from composer.metrics import LanguageCrossEntropy
from composer.models import HuggingFaceModel
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader, default_collate

from examples.reproductions import in_composer
from examples.reproductions.in_composer import fit, llama, patched
from fixkit_composer import constructors
from tests import reproductions
from tests.reproductions import assert_close, gpt2, one_at_a_time, ragged, weights_after


class TestReproductions(reproductions.Reproductions):
    script, section, package = in_composer, "Composer", "composer"
    left = frozenset({"accumulation"})  # The script sets accumulate_train_batch_on_tokens.

    @contextlib.contextmanager
    def patch_classes(self):
        with reproductions.restoring(Trainer, HuggingFaceModel):
            constructors.patch_classes()
            yield

    def test_fixkit_leaves_microbatches_that_the_backward_pass_weights(self):
        """Composer sets the share of a microbatch after the last event before its backward pass."""
        samples, backward = ragged([16, 16], [1, 14]), torch.Tensor.backward
        shares = iter([15 / 17, 2 / 17])

        def weighted(loss, **options):
            backward(loss * 2 * next(shares), **options)

        with mock.patch.object(torch.Tensor, "backward", weighted), self.with_fixkit() as findings:
            actual = weights_after(lambda: by_one(HuggingFaceModel(gpt2()), samples))
        assert {found.status for found in findings} == {"not_needed"}
        assert_close(actual, one_at_a_time(gpt2(), samples))


by_one = functools.partial(fit, device_train_microbatch_size=1)


@pytest.mark.parametrize("kind", ["tied", "lora", "metrics"])
def test_the_loss_patch_keeps_the_weights(kind):
    options = {
        "lora": {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_fc"])},
        "metrics": {"metrics": [LanguageCrossEntropy()], "use_logits": True},
    }.get(kind, {})

    def run():
        with mock.patch.object(in_composer, "DataLoader", lambda data, _: DataLoader(data, 4)):
            fit(HuggingFaceModel(gpt2(), **options), ragged([120] * 4, [1, 9, 120, 3]))

    with reproductions.largest_saved() as sizes:
        actual = weights_after(run, patched("loss"))
    assert (max(sizes) < 4 * 119 * 512) == (kind != "metrics")
    assert_close(actual, weights_after(run))


def test_the_precision_patch_leaves_a_run_with_no_scaler():
    with patched("precision"):
        state = fit(HuggingFaceModel(llama().half()), ragged([8, 8]))
    assert {parameter.dtype for parameter in state.model.parameters()} == {torch.float16}


@pytest.mark.parametrize("build", [llama, gpt2])
def test_the_init_patch_trains_as_a_normal_load_does(build):
    with torch.device("meta"):
        model = HuggingFaceModel(build())
    with patched("init"):
        model.load_state_dict((normal := HuggingFaceModel(build())).state_dict())
    actual, expected = (weights_after(lambda m=m: fit(m, ragged([9, 9]))) for m in (model, normal))
    assert torch.equal(actual, expected)


def test_the_tokenizer_patch_still_refuses_another_models_tokenizer():
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(600)}, unk_token="w0"))
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    with patched("tokenizer"), pytest.raises(ValueError, match="number of tokens"):
        HuggingFaceModel(llama(), words)


def test_the_collate_patch_equals_the_samples_one_at_a_time():
    samples = ragged([4, 17], [2, 5])
    actual = weights_after(lambda: fit(HuggingFaceModel(gpt2()), samples), patched("collate"))
    assert_close(actual, one_at_a_time(gpt2(), samples))


def test_the_splitting_patch_gives_each_microbatch_its_own_samples():
    def sample(n):  # As many turns as samples, so that no length tells the two apart.
        return {"turns": [torch.arange(4) + n] * 3, "meta": {"name": f"s{n}", "score": n}}

    samples = list(map(sample, range(3)))
    with patched("splitting"):
        spec = DataSpec(DataLoader(samples, 3))
    parts = spec.split_batch(default_collate(samples), 2)
    assert list(map(spec.get_num_samples_in_batch, parts)) == [2, 1]
    assert repr(parts) == repr([default_collate(samples[:2]), default_collate(samples[2:])])


@pytest.mark.parametrize("prompts", [(0, 12), (16, 3)])
def test_the_accumulation_patch_equals_one_batch(prompts):
    samples, model = ragged([16, 16], prompts), HuggingFaceModel(gpt2())
    run = functools.partial(by_one, model, samples, accumulate_train_batch_on_tokens=True)
    assert_close(weights_after(run, patched("accumulation")), one_at_a_time(gpt2(), samples))


def test_the_health_patch_stops_a_run_that_diverges_and_not_a_batch_with_no_labels():
    with patched("health"):
        fit(HuggingFaceModel(llama()), ragged([8] * 2, [8] * 2), max_duration="3ba")
        with pytest.raises(FloatingPointError):
            fit(HuggingFaceModel(llama()), ragged([8] * 2), float("inf"), max_duration="3ba")
