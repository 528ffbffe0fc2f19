"""Samples that will not stack, run apart in the Trainer."""

import functools

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

import fixkit
from fixkit.testing import samples
from tests import apart
from tests.apart import job, rows, token_mean
from tests.hf import driver, tiny
from tests.processes import run, two_ranks

train = functools.partial(driver.train, remove_unused_columns=False)


class TestChecks(apart.Checks):
    train = staticmethod(train)


def trainer_for(cls, data, size, config=apart.QUIET, *, model=None, args=(), **more):
    model = model or samples.llama()
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "remove_unused_columns": False,
        **dict(args),
    }
    optimizers = torch.optim.SGD(model.parameters(), 0.2), None
    more = {"train_dataset": data, "data_collator": samples.stack, **more}
    trainer = tiny.trainer(model, cls, settings, optimizers=optimizers, **more)
    trainer.report = None if config is None else fixkit.apply(trainer, config)
    return trainer


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = token_mean(model, inputs)
        return (loss, {}) if return_outputs else loss


def test_the_logged_loss_is_the_batchs_and_workers_send_the_parts():
    outcome, right = apart.assert_right(train, job(rows(4, 19, 7)), dataloader_num_workers=1)
    torch.testing.assert_close(outcome.losses, right.losses)


@pytest.mark.parametrize("config", [{}, {"loss": False}])
def test_the_trainers_count_of_labels_and_tokens_covers_every_part(config):
    class Reads(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert inputs.pop("extra").shape[1] == 2 * inputs["input_ids"].shape[1]
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    data = [{**one, "extra": one["input_ids"] * 2} for one in samples.rows(4, ragged=True)]
    args = {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": True}
    fixed = trainer_for(Reads, data, 2, {**apart.QUIET, **config}, args=args)
    fixed.train()
    alone = trainer_for(Reads, data, 1, None, args={**args, "gradient_accumulation_steps": 4})
    alone.train()
    assert apart.ran_apart(fixed.report)
    torch.testing.assert_close(fixed.model.state_dict(), alone.model.state_dict())
    assert fixed.state.num_input_tokens_seen == alone.state.num_input_tokens_seen
    assert fixed.state.total_flos == alone.state.total_flos


class TwoPasses(transformers.Trainer):
    """It has its own loader and step, and two backward passes."""

    calls = 0

    def get_train_dataloader(self):
        size = self.args.per_device_train_batch_size
        return self.accelerator.prepare(DataLoader(self.train_dataset, size))

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.calls += 1
        self.log({"call": self.calls})
        losses = []
        for ids in (inputs["versions"][0], inputs["versions"][-1]):
            losses.append(model(ids).logits.logsumexp(-1).mean())
            self.accelerator.backward(losses[-1])
        return sum(losses).detach()


def versions(*shapes):
    return [{"versions": [torch.arange(2 + i, 2 + i + n) for i in range(t)]} for t, n in shapes]


def test_a_step_with_several_backward_passes():
    data = versions((2, 5), (4, 11))
    fixed = trainer_for(TwoPasses, data, 2, data_collator=default_collate)
    fixed.train()
    model = samples.llama()
    ends = [ids[None] for one in data for ids in (one["versions"][0], one["versions"][-1])]
    loss = sum(model(ids).logits.logsumexp(-1).mean() for ids in ends) / 2
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.2).step()
    torch.testing.assert_close(fixed.model.state_dict(), model.state_dict())
    history = fixed.state.log_history
    assert [entry["call"] for entry in history if "call" in entry] == [1, 2]
    assert history[-1]["train_loss"] == pytest.approx(loss.item(), abs=1e-4)


def clips(trainer, loss):
    trainer.accelerator.backward(loss)
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1)


def steps(trainer, loss):
    trainer.accelerator.backward(loss)
    trainer.optimizer.step()


@pytest.mark.parametrize("finish", [clips, steps, lambda _, loss: loss.backward()])
def test_a_step_that_uses_the_gradients_stops(finish):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            finish(self, loss := token_mean(model, inputs))
            return loss.detach()

    trainer = trainer_for(Own, rows(4, 9), 2)
    with pytest.raises(fixkit.FixkitError, match=r"collate\.fill"):
        trainer.train()
    assert "stopped" in tiny.statuses(trainer.report)["collate"]
    torch.testing.assert_close(trainer.model.state_dict(), samples.llama().state_dict())


def test_a_loader_that_dispatches_its_batches_stops():
    args = {"accelerator_config": {"dispatch_batches": True}}
    with pytest.raises(fixkit.FixkitError, match=r"collate\.fill"):
        trainer_for(OwnLoss, rows(4, 9), 2, args=args).train()


def test_the_evaluation_loss_is_that_of_the_batch():
    data, args = rows(4, 9), {"label_names": ["target"]}
    fixed = trainer_for(OwnLoss, data, 2, args=args)
    right = apart.one_at_a_time(job(data)).losses[0]
    assert fixed.evaluate(data)["eval_loss"] == pytest.approx(right)
    assert apart.ran_apart(fixed.report)
    with pytest.raises(fixkit.FixkitError, match=r"collate\.fill"):
        fixed.predict(data)


def test_other_code_that_reads_the_loader_stops():
    batch = next(iter(trainer_for(OwnLoss, rows(4, 9), 2).get_train_dataloader()))
    with pytest.raises(fixkit.FixkitError, match=r"collate\.fill"):
        batch["source"]


@pytest.mark.slow
def test_on_two_ranks():
    assert run(*two_ranks(), "-m", __name__).stdout.count("every check passed") == 2


if __name__ == "__main__":
    for unused in (False, True):
        settings = {"ddp_find_unused_parameters": unused, "ddp_timeout": 60}
        apart.on_two_ranks(functools.partial(train, **settings), False, checkpointing=not unused)

    data = versions((2, 5), (2, 5), (2, 5), (4, 11))  # Only rank 1's batch is in parts.
    fixed = trainer_for(TwoPasses, data, 2, data_collator=default_collate)
    fixed.train()
    model = samples.llama()
    ends = [ids[None] for one in data for ids in (one["versions"][0], one["versions"][-1])]
    (sum(model(ids).logits.logsumexp(-1).mean() for ids in ends) / 4).backward()
    torch.optim.SGD(model.parameters(), 0.2).step()
    torch.testing.assert_close(fixed.model.state_dict(), model.state_dict())
    print("every check passed")
    torch.distributed.destroy_process_group()
