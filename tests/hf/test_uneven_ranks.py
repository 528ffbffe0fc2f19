"""Token weighting in Accelerate loops on two ranks that do not do the same things."""

import contextlib
import datetime
import os

import accelerate
import pytest
import torch
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import own_loss, summary, with_label_tokens
from tests.hf.test_loop_steps import large_batches, new_model
from tests.processes import FIXKIT, run, two_ranks

BATCHES = with_label_tokens(1, 21, 9, 4, 2, 15, 6, 0, 3, 11, 20, 5)
FIXED = ("fixed", "loss.weigh_by_tokens", "accumulation fixed")


@pytest.mark.slow
def test_ranks_that_skip_or_run_out():
    printed = run(*FIXKIT, "run", *two_ranks(), "-m", __name__).stdout
    assert printed.count("every check passed") == 2


def train(config=None, *, batches=BATCHES, skipped=(), no_step=(), around=None, step=own_loss):
    """Rank r takes every other batch from the r-th. ``skipped`` get no backward pass."""
    accelerator, bare = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), new_model()
    report = fixkit.apply(bare, {"report": False, "health": False, **(config or {})})
    model, optimizer = accelerator.prepare(bare, torch.optim.SGD(bare.parameters(), 0.1))
    with around(model) if around else contextlib.nullcontext():
        for index in range(accelerator.process_index, len(batches), 2):
            ids, labels = batches[index]
            with accelerator.accumulate(model):
                loss = step(model(ids), labels)
                if index not in skipped:
                    accelerator.backward(loss)
                if around is None:
                    accelerator.gather(loss.detach())  # A collective that ours must not meet.
                if index not in no_step:
                    optimizer.step()
                optimizer.zero_grad()
    return bare.state_dict(), summary(report)


def assert_left_alone(config=None, **options):
    unpatched, _ = train({"loss": False}, **options)
    weights, findings = train(config, **options)
    assert_close(weights, unpatched, rtol=0, atol=0)
    assert FIXED not in findings
    return [status for status, setting, _ in findings if setting == FIXED[1]]


def mixed_on_one_rank(logits, labels):
    loss = own_loss(logits, labels)
    return loss + logits.square().mean() if os.environ["RANK"] == "1" else loss


def main():
    for skipped in ((), (1,), (0, 2, 9)):
        weights, findings = train(skipped=skipped)
        kept = [[BATCHES[i] for i in part if i not in skipped] for part in (range(6), range(6, 12))]
        assert_close(weights, large_batches(*kept))
        assert FIXED in findings
    train(no_step=(5,))
    train(skipped=(4, 5), no_step=(5,))
    weights, findings = train(step=mixed_on_one_rank)
    assert all(tensor.isfinite().all() for tensor in weights.values())

    assert assert_left_alone(batches=with_label_tokens(*[7] * 12)) == []
    for mode in ("exact", "observe"):  # Each rank's own microbatches are even.
        assert assert_left_alone({"mode": mode}, batches=with_label_tokens(*[2, 9] * 3)) == [
            "warning"
        ]
    assert_left_alone(batches=BATCHES[:11], around=lambda model: model.join())
    assert_left_alone(around=lambda model: model.no_sync())  # As in local SGD.


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    main()
    print("every check passed")
    torch.distributed.destroy_process_group()
