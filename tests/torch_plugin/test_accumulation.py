"""Which hand-written accumulation is token-weighted. Fabric's goes through the same code."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fixkit.testing import samples
from tests.torch_plugin.driver import enabled, report_of, warnings

ROWS = samples.rows(8)


def mean(model, rows):
    return model(**samples.stack(rows)).loss


def count(rows):
    return sum(label != -100 for row in rows for label in row["labels"])


def one_batch(model, parts):
    mean(model, [row for rows in parts for row in rows]).backward()


def divided(model, parts):
    for rows in parts:
        (mean(model, rows) / len(parts)).backward()


def multiplied(model, parts):
    for rows in parts:
        (mean(model, rows) * (1 / len(parts))).backward()


def abandoned_once(model, parts):
    first, *_ = batches = list(parts)
    (mean(model, first) / len(parts)).backward()
    model.zero_grad(set_to_none=False)
    divided(model, batches)


def retried_after_an_error(model, parts):
    batches = list(parts)
    (loss := mean(model, batches[0])).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (loss / len(parts)).backward()
    model.zero_grad()
    divided(model, batches)


def over_tasks(model, parts):
    loaders = [iter(DataLoader(rows, 2, collate_fn=list)) for rows in parts.batches]
    for loader in loaders:
        (mean(model, next(loader)) / len(loaders)).backward()


def over_zipped_tasks(model, parts):
    loaders = [DataLoader(rows, 2, collate_fn=list) for rows in parts.batches]
    for batches in zip(*loaders, strict=True):
        divided(model, batches)


def over_the_samples_of_a_batch(model, parts):
    for rows in DataLoader(ROWS, len(ROWS), collate_fn=list):
        divided(model, [[row] for row in rows])


def with_no_loader(model, parts):
    divided(model, parts.batches)


def weighted_by_the_script(model, parts):
    for rows in parts:
        (mean(model, rows) * count(rows) / sum(map(count, parts.batches))).backward()


def undivided(model, parts):
    for rows in parts:
        mean(model, rows).backward()


def two_objectives(model, parts):
    (mean(model, next(iter(parts))) / 2).backward()
    (mean(model, next(iter(parts))) / 2).backward()


def clipped_in_between(model, parts):
    for rows in parts:
        (mean(model, rows) / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def after_a_penalty(model, parts):
    model.lm_head.weight.grad = 0.1 * model.lm_head.weight.detach()
    divided(model, parts)


def means_of_samples(model, parts):
    for rows in parts:
        batch = samples.stack(rows[:1])
        logits = model(batch["input_ids"]).logits[0]
        (F.cross_entropy(logits[:-1], batch["labels"][0, 1:]) / len(parts)).backward()


class Parts:
    """The microbatches of one update, as a loader gives them."""

    def __init__(self, rows):
        self.batches = [rows[start : start + 2] for start in range(0, len(rows), 2)]
        self._iterator = iter(DataLoader(rows, 2, collate_fn=list))

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return self._iterator


def train(config, accumulate, rows=ROWS):
    with enabled(config):
        model = samples.llama()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            (accumulate if callable(accumulate) else accumulate[step])(model, Parts(rows))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return model


@pytest.mark.parametrize(
    "accumulate", [divided, multiplied, abandoned_once, retried_after_an_error]
)
def test_a_mean_of_means_becomes_the_mean_of_one_batch(accumulate):
    right, model = train(None, one_batch), train({}, accumulate)
    assert (train(None, accumulate).lm_head.weight - right.lm_head.weight).abs().max() > 1e-3
    assert_close(model.state_dict(), right.state_dict())
    assert report_of(model).summary["changed_result"] == ["loss.weigh_by_tokens"]
    assert not warnings(model)


@pytest.mark.parametrize(
    ("accumulate", "rows", "warns"),
    [
        (divided, samples.rows(8, targets=[9]), False),
        (weighted_by_the_script, ROWS, False),
        (clipped_in_between, ROWS, False),
        (undivided, ROWS, True),
        (two_objectives, ROWS, True),
        (after_a_penalty, ROWS, True),
        (means_of_samples, ROWS, True),
        (over_tasks, ROWS, True),
        (over_zipped_tasks, ROWS, True),
        (over_the_samples_of_a_batch, ROWS, True),
        (with_no_loader, ROWS, True),
    ],
)
def test_anything_else_is_left_bit_for_bit(accumulate, rows, warns):
    unpatched, model = (train(config, accumulate, rows) for config in (None, {}))
    assert_close(model.state_dict(), unpatched.state_dict(), rtol=0, atol=0)
    assert not report_of(model).summary["changed_result"]
    assert bool(warnings(model)) == warns


def test_the_key_stands_in_for_a_loader():
    model = train({"loss": {"weigh_by_tokens": True}}, with_no_loader)
    assert_close(model.state_dict(), train(None, one_batch).state_dict())


def test_a_script_may_correct_a_short_update_itself():
    def short(model, parts):
        for rows in parts:
            (mean(model, rows) / (2 * len(parts))).backward()
        for parameter in model.parameters():
            parameter.grad *= 2

    def small(accumulate):  # So that clipping hides nothing.
        def step(model, parts):
            accumulate(model, parts)
            for parameter in model.parameters():
                parameter.grad *= 0.01

        return step

    model = train({}, [divided, small(short)])
    assert_close(model.state_dict(), train(None, [one_batch, small(one_batch)]).state_dict())


def test_weighting_that_ends_says_so_and_keeps_the_scripts_scale():
    def with_a_penalty_last(model, parts):
        (mean(model, parts.batches[0]) / len(parts)).backward()
        model.lm_head.weight.square().mean().backward()

    model = train({}, [divided, with_a_penalty_last])
    assert_close(model.state_dict(), train(None, [one_batch, with_a_penalty_last]).state_dict())
    assert len(warnings(model)) == 1
