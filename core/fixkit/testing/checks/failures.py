"""Each failure in the unpatched framework, and then with fixkit."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
import transformers

import fixkit
from fixkit.testing import samples
from fixkit.testing.checks.base import Checks
from fixkit.testing.job import CHUNKED, Job, assert_same_run, assert_same_weights, differ
from fixkit.testing.reference import plain_loop
from fixkit.testing.samples import Batch

LOGITS = 4 * (samples.LENGTH - 1) * samples.VOCAB


def emptied(**changes: Any) -> Any:
    """A model that was loaded on the meta device, and then materialized and initialized."""
    with torch.device("meta"):
        model = samples.llama(**changes)
    with pytest.warns(UserWarning, match="no-op"):
        model.load_state_dict(samples.llama(**changes).state_dict())
    model.to_empty(device="cpu")
    model.tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        torch.nn.init.normal_(tensor, std=0.02)
    return model


class FailureChecks(Checks):
    immune: tuple[str, ...] = ()
    """The fixes whose failure the unpatched framework cannot have."""

    def test_the_loss_holds_all_the_logits(self) -> None:
        (unpatched, before), (fixed, after) = (
            self.metered(Job(c, steps=2)) for c in (None, CHUNKED)
        )
        assert before >= LOGITS > 2 * after
        assert_same_run(fixed, unpatched)

    def test_fp16_weights_meet_a_scaler(self) -> None:
        def job(config: Any) -> Job:
            return Job(config, samples.llama().half(), scaler=True, steps=12, lr=0.1)

        if "precision" not in self.immune:
            with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
                self.train(job(None))
        fixed = self.train(job(CHUNKED))
        assert fixed.statuses("precision") == {
            "not_needed" if "precision" in self.immune else "fixed"
        }
        assert {tensor.dtype for tensor in fixed.weights.values()} == {torch.float32}
        assert sum(fixed.losses[-4:]) < sum(fixed.losses[:4])

    @pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
    def test_a_load_into_meta_tensors_does_nothing(self, tied: bool) -> None:
        samples.llama(tie_word_embeddings=tied).save_pretrained("weights")
        right = plain_loop(Job(model=samples.llama(tie_word_embeddings=tied)))
        assert differ(self.train(Job(None, emptied(tie_word_embeddings=tied))), right)
        config = {**CHUNKED, "init": {"weights": "weights"}}
        fixed = self.train(Job(config, emptied(tie_word_embeddings=tied)))
        assert_same_run(fixed, right)
        assert fixed.statuses("init") == {"fixed"}

    def test_the_tokenizer_lacks_a_special_token(self) -> None:
        def job(config: Any) -> Job:
            tokenizer = samples.tokenizer(pad=False)
            collator = transformers.DataCollatorForSeq2Seq(tokenizer)
            model, rows = samples.llama(pad_token_id=None), samples.rows(ragged=True)
            return Job(config, model, tokenizer, rows, collator)

        with pytest.raises((ValueError, TypeError), match=r"padding token|must be Tensor"):
            self.train(job(None))
        fixed = self.train(job(CHUNKED))
        assert_same_run(fixed, plain_loop(job(None)))
        assert "fixed" in fixed.statuses("tokenizer")

    def test_ragged_samples_will_not_batch(self) -> None:
        def job(config: Any) -> Job:
            return Job(config, rows=samples.rows(ragged=True))

        if "collate" not in self.immune:
            with pytest.raises(RuntimeError, match="equal size"):
                self.train(job(None))
        fixed = self.train(job({**CHUNKED, "collate": {"fill": samples.FILL}}))
        assert_same_run(fixed, plain_loop(job(None)))
        assert fixed.statuses("collate") == {"not_needed" if "collate" in self.immune else "fixed"}

    def test_ragged_samples_without_a_fill_train_rightly_or_stop(self) -> None:
        def job(config: Any) -> Job:
            return Job(config, rows=samples.rows(ragged=True), steps=2)

        try:
            fixed = self.train(job(CHUNKED))
        except fixkit.FixkitError as error:  # The adapter knows no step, and runs nothing apart.
            if "collate.fill" not in str(error):
                raise
        else:
            assert_same_weights(fixed, plain_loop(job(None)))


class OwnStepFailureChecks(Checks):
    def test_a_hand_written_distillation_holds_several_copies_of_the_logits(self) -> None:
        def job(config: Any) -> Job:
            teacher = samples.llama(seed=1).eval().requires_grad_(False)
            if config:
                fixkit.apply(teacher, config)

            def distil(model: Any, batch: Batch) -> Any:
                output, mask = model(**batch), batch["attention_mask"].unsqueeze(-1)
                targets = F.softmax(teacher(batch["input_ids"]).logits / 2, -1)
                terms = F.kl_div(F.log_softmax(output.logits / 2, -1), targets, reduction="none")
                return output.loss + (terms * mask).sum() / mask.sum()

            return Job(config, loss=distil, steps=2)

        (unpatched, before), (fixed, after) = (self.metered(job(c)) for c in (None, CHUNKED))
        assert before >= LOGITS > 2 * after
        assert_same_weights(fixed, unpatched)
