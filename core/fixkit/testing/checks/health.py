"""The health check's alarms, the cases that raise none, and what is done about bf16 updates."""

import contextlib
import importlib.util
import math
import re
from collections.abc import Iterator
from typing import Any

import pytest
import torch
import transformers
from torch import nn

from fixkit import FixkitError
from fixkit.testing import samples
from fixkit.testing.checks.base import Checks
from fixkit.testing.job import Job, Outcome, assert_same_weights, differ
from fixkit.testing.samples import ADAM, Batch, mean_loss

QUIET = {"report": False}


def filled(value: float, part: str = "") -> Any:
    model = samples.llama()
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.data.fill_(value)
    return model


def with_lora() -> Any:
    """The model, frozen but for two low-rank matrices in its block. The second starts at zero."""
    model = samples.llama().requires_grad_(False)
    mlp = model.model.layers[0].mlp
    mlp.lora = nn.Sequential(nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False))
    nn.init.zeros_(mlp.lora[1].weight)
    mlp.register_forward_hook(lambda mlp, args, output: output + mlp.lora(*args))
    return model


class NeverMoved(nn.Linear):
    """Slips past a trainer's ``to()``, as a layer does that a sharding wrapper ignores."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return self


@contextlib.contextmanager
def stops(topic: str, naming: str | None = None) -> Iterator[None]:
    with pytest.raises(FixkitError, match=naming) as stop:
        yield
    assert stop.value.topic == topic


def has_no_alarm(outcome: Outcome) -> bool:
    return outcome.statuses("health") == {"not_needed"}


class HealthChecks(Checks):
    def test_nan_weights_stop_the_run_and_the_first_is_named(self) -> None:
        with stops("non-finite initial weights", r"embed_tokens\.weight"):
            self.train(Job(QUIET, filled(math.nan)))

    def test_weights_of_zero_give_no_gradient_and_stop_the_run(self) -> None:
        unpatched = self.train(Job(None, filled(0)))
        assert unpatched.losses == pytest.approx([math.log(samples.VOCAB)] * 4)
        with stops("zero gradients"):
            self.train(Job(QUIET, filled(0)))

    def test_under_observe_a_stop_is_a_warning(self) -> None:
        outcome = self.train(Job({**QUIET, "mode": "observe"}, filled(0)))
        assert "zero gradients" in outcome.topics("health", "warning")
        assert len(outcome.losses) == 4

    def test_a_nan_parameter_that_nothing_reads_raises_no_alarm(self) -> None:
        model = samples.llama()
        model.unused = nn.Parameter(torch.full((4,), math.nan))
        assert has_no_alarm(self.train(Job(QUIET, model)))

    def test_a_pretrained_model_that_only_guesses_is_suspect(self) -> None:
        filled(0, "lm_head").save_pretrained("guesser")
        model = transformers.AutoModelForCausalLM.from_pretrained("guesser").train()
        outcome = self.train(Job(QUIET, model))
        assert "guessing" in outcome.topics("health", "warning")
        assert "5.545" in outcome.messages("warning")

    def test_weights_that_do_not_move_are_reported(self) -> None:
        assert "still" in self.train(Job(QUIET, lr=1e-30)).topics("health", "warning")

    def test_a_learning_rate_of_zero_raises_no_alarm(self) -> None:
        assert has_no_alarm(self.train(Job(QUIET, lr=0.0)))

    def test_idle_experts_raise_no_alarm(self) -> None:
        settings: dict[str, Any] = {
            **samples.llama().config.to_diff_dict(),
            "num_key_value_heads": 2,
        }
        del settings["model_type"]
        config = transformers.MixtralConfig(**settings, num_local_experts=16, num_experts_per_tok=2)
        model = transformers.MixtralForCausalLM(config)
        router = next(p for name, p in model.named_parameters() if name.endswith("gate.weight"))
        router.data.zero_()  # Every token goes to the same two.
        assert has_no_alarm(self.train(Job(QUIET, model, steps=1)))

    def test_8_bit_state_trains_alike_and_resumes_without_fixkit(self) -> None:
        config = {**QUIET, "precision": {"optimizer_state": "8bit"}}
        if importlib.util.find_spec("torchao") is None:
            with pytest.raises(FixkitError, match="needs torchao"):
                self.train(Job(config, **ADAM))
            return
        first = self.train(Job(config, save_to="saved", **ADAM))
        assert "8bit" in first.topics("precision", "fixed")
        assert "8,192" in first.messages("fixed")
        resumed = self.train(Job(None, steps=8, resume_from=first.checkpoint, **ADAM))
        unpatched, start = self.train(Job(None, steps=8, **ADAM)), samples.llama().state_dict()
        for name, weight in unpatched.weights.items():
            assert (resumed.weights[name] - weight).norm() < 0.1 * (weight - start[name]).norm()


class OwnStepHealthChecks(Checks):
    def test_a_meta_tensor_stops_the_run_if_it_is_read(self) -> None:
        def job(*, reads: bool) -> Job:
            def loss(model: Any, batch: Batch) -> torch.Tensor:
                if reads:
                    extra(torch.ones(2, device="meta"))
                return mean_loss(model, batch)

            model = samples.llama()
            model.extra = extra = NeverMoved(2, 2, device="meta")
            return Job({**QUIET, "init": False}, model, loss=loss)

        assert has_no_alarm(self.train(job(reads=False)))
        with stops("meta tensors", r"extra\.weight"):
            self.train(job(reads=True))

    def test_an_orphaned_optimizer_stops_the_run(self) -> None:
        def job(config: Any) -> Job:
            return Job(config, held=list(samples.llama().parameters()))

        unpatched = self.train(job(None))
        torch.testing.assert_close(unpatched.weights, samples.llama().state_dict(), rtol=0, atol=0)
        with stops("stale optimizer"):
            self.train(job({**QUIET, "init": False}))

    def test_missing_gradients_are_reported(self) -> None:
        def cut(model: Any, batch: Batch) -> torch.Tensor:
            return mean_loss(model, batch).detach().requires_grad_() * 1

        assert self.train(Job(QUIET, loss=cut)).topics("health", "warning") == {"zeros"}

    def test_a_loss_that_starts_late_raises_no_alarm(self) -> None:
        def job(config: Any) -> Job:
            weights = iter([0.0] * 4)
            return Job(config, loss=lambda *both: mean_loss(*both) * next(weights, 1.0), steps=6)

        watched = self.train(job(QUIET))
        assert has_no_alarm(watched)
        assert_same_weights(watched, self.train(job(None)))

    @pytest.mark.filterwarnings("ignore:None of the inputs")
    @pytest.mark.parametrize("head_trains", [False, True])
    def test_reentrant_checkpointing_cuts_loras_gradients(self, head_trains: bool) -> None:
        def job(config: Any) -> Job:
            model = with_lora()
            model.lm_head.requires_grad_(head_trains)
            model.gradient_checkpointing_enable({"use_reentrant": True})
            model.get_input_embeddings()._forward_hooks.clear()  # transformers 5 adds a workaround.
            return Job(config, model, steps=1)

        if head_trains:
            assert not self.train(job(None)).weights["model.layers.0.mlp.lora.1.weight"].any()
            assert "reentrant checkpointing" in self.train(job(QUIET)).topics("health", "warning")
        else:
            with stops("reentrant checkpointing", r"lora\.0\.weight.*use_reentrant=False"):
                self.train(job(QUIET))

    def test_a_model_in_eval_mode_is_named_unless_the_trainer_wakes_it(self) -> None:
        modes = []

        def noting(model: Any, batch: Batch) -> torch.Tensor:
            modes.append(model.training)
            return mean_loss(model, batch)

        for step in (noting, lambda model, batch: noting(model.eval(), batch)):
            model = samples.llama(attention_dropout=0.1).eval()
            model.gradient_checkpointing_enable()
            warned = self.train(Job(QUIET, model, loss=step, steps=1)).topics("health", "warning")
            assert ("eval mode" in warned) != modes[-1]

    def test_one_bad_batch_that_a_scaler_skips_raises_no_alarm(self) -> None:
        factors = iter([1.0, math.nan])
        job = Job(QUIET, loss=lambda *both: mean_loss(*both) * next(factors, 1), scaler=True)
        assert not self.train(job).messages("warning")

    def test_steps_that_a_scaler_skips_raise_no_alarm(self) -> None:
        model, factors = samples.llama(), iter([math.inf] * 4)
        model.lm_head.weight.register_hook(lambda gradient: gradient * next(factors, 1))
        outcome = self.train(Job(QUIET, model, scaler=True, steps=6, lr=0.1))
        assert has_no_alarm(outcome)
        assert differ(outcome, self.train(Job(None, steps=1, lr=0.0)))

    def test_loras_zero_matrix_raises_no_alarm(self) -> None:
        unpatched, watched = (
            self.train(Job(config, with_lora(), steps=1)) for config in (None, QUIET)
        )
        assert has_no_alarm(watched)
        assert_same_weights(watched, unpatched)

    def test_training_from_scratch_raises_no_alarm(self) -> None:
        outcome = self.train(Job(QUIET, filled(0, "lm_head")))
        assert outcome.losses[0] == pytest.approx(math.log(samples.VOCAB))
        assert has_no_alarm(outcome)

    def test_lost_bf16_updates_are_measured_and_kept(self) -> None:
        def run(choice: str) -> Outcome:
            config = {**QUIET, "precision": {"bf16_updates": choice}}
            return self.train(Job(config, samples.llama().bfloat16(), optimizer="adamw", lr=2e-5))

        def moved(outcome: Outcome) -> torch.Tensor:
            start = samples.llama().bfloat16().state_dict()
            return torch.cat([(outcome.weights[k].float() - start[k]).flatten() for k in start])

        kept, wide = run("keep"), run("fp32")
        lost, *_ = re.findall(r"(\d+)%", kept.messages("warning"))
        assert int(lost) > 90
        assert wide.statuses("precision") == {"fixed"}
        exact = moved(wide)
        assert moved(kept) @ exact < 0.2 * (exact @ exact)
        if importlib.util.find_spec("torchao") is not None:
            rounded = run("stochastic")
            assert rounded.statuses("precision") == {"fixed"}
            assert 0.85 < moved(rounded) @ exact / (exact @ exact) < 1.15
