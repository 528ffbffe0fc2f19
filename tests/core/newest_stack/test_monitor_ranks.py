import json

import pytest

from tests.core.newest_stack import monitor_ranks
from tests.processes import run, two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("layout", monitor_ranks.LAYOUTS)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run(*two_ranks(), "-m", monitor_ranks.__name__, folder)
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
    assert on_both("healthy") == [["not_needed", "health", "learning"]]
    assert on_both("no_labels_on_one_rank") == on_both("fp16_with_a_frozen_part") == []


@pytest.mark.parametrize(
    "name",
    [
        "a_loss_that_starts_late",
        "new_tokens_on_the_last_shard",
        "a_rank_skips_a_step",
        "uneven_data_in_a_warm_up",
    ],
)
def test_no_false_alarm_and_no_hang(on_both, name):
    assert on_both(name) == []


def test_the_ranks_stop_together(ranks, on_both, layout):
    topics = [rank[f"{layout}: nan_on_one_rank"][0] for rank in ranks]
    assert topics == ["non-finite weights", "non-finite initial weights"]
    for rank in ranks:
        topic, message = rank[f"{layout}: late_nan_on_one_rank"]
        assert topic == "non-finite weights"
        assert "update 19" in message
    assert on_both("zero_weights")[0] == "zero gradients"


def test_a_run_that_does_not_learn_is_reported(on_both, layout):
    if "fsdp1" not in layout:  # There a rank holds too few of this model's tensors to tell.
        assert on_both("zero_gradients") == [["warning", "health", "zeros"]]
    if layout in ("ddp", "fsdp2"):  # FSDP1's flat shards look like no parameter of the optimizer.
        assert on_both("stale_optimizer")[0] == "stale optimizer"
    else:
        assert on_both("stale_optimizer") == [["warning", "health", "stale optimizer"]]


def test_a_check_that_raises_on_one_rank_does_not_hang_the_other(ranks, layout):
    found = [rank[f"{layout}: check_raises_on_one_rank"] for rank in ranks]
    assert found == [[], [["warning", "health", "fault: the health check"]]]


def test_lost_updates_are_measured_on_each_shard(ranks, layout):
    for rank in ranks:
        assert rank[f"{layout}: lost_updates"] == [["warning", "precision.bf16_updates", ""]]


def test_replicas_round_alike(on_both):
    assert sum(map(bool, on_both("stochastic"))) > 50


def test_8_bit_shards_are_saved_as_plain_ones(on_both):
    distance, packed = on_both("eight_bit_resumed_without")
    assert packed
    assert distance < 0.03


def test_a_mix_of_dtypes_is_explained_before_fsdp1_refuses_it(on_both, layout):
    early, late = on_both("fp32_adapter_in_a_bf16_block")
    assert early == [["not_needed", "precision", "dtypes of a unit"]] * (layout != "ddp")
    assert "Must flatten tensors" in late if "fsdp1" in layout else late == []
