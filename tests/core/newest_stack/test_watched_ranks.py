import json

import pytest

from tests.core.newest_stack import watched_ranks
from tests.processes import run, two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("layout", watched_ranks.LAYOUTS)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run(*two_ranks(), "-m", watched_ranks.__name__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture
def on_both(ranks, layout):
    """Return what a case gave, which must be the same on both ranks."""

    def outcome(name):
        first, second = (rank[f"{layout}: {name}"] for rank in ranks)
        assert first == second
        return first

    return outcome


def test_healthy_shards_raise_no_alarm(on_both):
    assert on_both("healthy") == ["The weights are finite, gradients arrive and the weights move."]
    assert on_both("no_target_on_one_rank") == on_both("fp16_with_a_frozen_part") == []


def test_the_ranks_stop_together(on_both):
    assert "NaN or infinity before training" in on_both("nan_on_one_rank")
    assert "NaN or infinity after update 10" in on_both("late_nan_on_one_rank")
    assert "Every gradient was zero" in on_both("zero_gradients")
    assert "The optimizer holds none" in on_both("orphaned")


def test_a_rank_that_cannot_look_does_not_hang_the_other(on_both):
    (message,) = on_both("blind_on_one_rank")
    assert "The health check failed" in message


def test_lost_updates_are_measured_on_each_shard(ranks, layout):
    for rank in ranks:
        assert "bf16 rounding lost" in rank[f"{layout}: lost_updates"][0]


def test_replicas_round_alike(on_both):
    assert sum(map(bool, on_both("stochastic"))) > 50


def test_8_bit_shards_are_saved_as_plain_ones(on_both):
    distance, packed = on_both("eight_bit_resumed_without")
    assert packed
    assert distance < 0.03


def test_a_mix_of_dtypes_is_explained_before_fsdp1_refuses_it(on_both, layout):
    early, late = on_both("fp32_adapter_in_a_bf16_block")
    assert ["one dtype in each unit" in text for text in early] == [True] * (layout != "ddp")
    assert ["Must flatten tensors" in text for text in late] == [True] * ("fsdp1" in layout)
