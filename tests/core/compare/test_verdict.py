"""What is recorded of a loop, and which differences count."""

import sys

import pytest
import torch

from fixkit import Finding
from fixkit.commands.compare.processes import Outcome
from fixkit.commands.compare.records import Scratch
from fixkit.commands.compare.summaries import summarize
from fixkit.commands.compare.verdict import Totals, judge, judge_repeat
from tests.core.compare import loops
from tests.processes import run

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    errors = run(sys.executable, "-m", loops.__name__, folder).stderr

    def outcome(name):
        scratch = Scratch(folder / name)
        endings = [progress.ending for progress in scratch.progress().values()]
        assert any(endings), errors
        return Outcome(scratch.steps(), None, endings[0], [], [], saw_trainer=False)

    return outcome


@slow
def test_the_totals_are_those_of_the_loop(recorded):
    model, seen = loops.Model(), recorded("plain")
    optimizer = loops.sgd(model.parameters())
    assert seen.steps == loops.STEPS
    for index, ids in enumerate(loops.batches()[: loops.STEPS]):
        (loss := model(ids)).backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
        optimizer.step()
        optimizer.zero_grad()
        totals = Totals.of(seen, index)
        expected = pytest.approx((loss.item(), norm, loops.RATE * norm), rel=1e-4)
        assert (totals.loss, totals.grad_norm, totals.change_norm) == expected


@slow
@pytest.mark.parametrize(
    "name", ["accumulated", "closure", "wrapped", "two optimizers", "recomputed", "scaled"]
)
def test_the_same_steps_taken_another_way_agree(recorded, name):
    assert judge(recorded("plain"), recorded(name)).kind == "agree"


@slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="no fused optimizer on a CPU")
def test_a_step_that_a_scaler_skips_does_not_count_in_a_fused_optimizer(recorded):
    fused = recorded("scaled and fused")
    assert judge(recorded("plain"), fused).kind == "agree"
    assert [step.skipped for step in fused.ranks[0]] == [2, 0, 0, 0]


@slow
@pytest.mark.parametrize("loop", ["clipped", "clipped by a given norm"])
def test_the_gradient_norm_is_that_before_clipping(recorded, loop):
    clipped, plain = (Totals.of(recorded(name), 0) for name in (loop, "plain"))
    assert clipped.grad_norm == pytest.approx(plain.grad_norm)
    assert clipped.change_norm == pytest.approx(loops.RATE * 0.01, rel=1e-3)


@slow
def test_equal_norms_do_not_hide_another_direction(recorded):
    plain, swapped = recorded("plain"), recorded("swapped")
    assert Totals.of(swapped, 2).grad_norm == pytest.approx(Totals.of(plain, 2).grad_norm)
    verdict = judge(plain, swapped)
    assert (verdict.kind, verdict.reason[:9]) == ("differ", "At step 3")
    assert judge_repeat(plain, swapped).kind == "cannot tell"
    assert judge_repeat(plain, plain) is None


@slow
def test_equal_gradients_do_not_hide_another_weight_change(recorded):
    verdict = judge(recorded("plain"), recorded("faster"))
    assert (verdict.kind, verdict.reason[:9]) == ("differ", "At step 1")


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
def test_rounding_under_adam_agrees_and_a_change_does_not(recorded, precision):
    assert judge(recorded(precision), recorded(f"{precision} chunked")).kind == "agree"
    assert judge(recorded(precision), recorded(f"{precision} halved")).kind == "differ"


@slow
def test_the_rounding_of_bf16_does_not_hide_a_change_that_fixkit_reports(recorded):
    plain, same, near = map(recorded, ("autocast", "autocast", "autocast faster"))
    assert judge(plain, near).kind == "agree"
    same.findings = near.findings = [Finding("loss", "fixed", "Seen.", effect="changed_result")]
    assert [judge(plain, run).kind for run in (same, near)] == ["agree", "differ"]


@slow
@pytest.mark.parametrize("name", ["poisoned", "always skipped", "by hand"])
def test_a_run_that_does_not_train(recorded, name):
    plain, failed = recorded("plain"), recorded(name)
    assert judge(failed, plain).kind == "rescued"
    assert judge(plain, failed).kind == "broken"
    assert judge(failed, failed).kind == "cannot tell"
    assert judge_repeat(failed, plain).kind == "cannot tell"


@pytest.mark.parametrize("changed", [slice(None), slice(7, 8), slice(-3, None)])
def test_a_projection_keeps_distances_and_draws_no_random_number(changed):
    first = torch.randn(1_200_003)
    second = first.clone()
    second[changed] += torch.randn_like(second[changed])
    state = torch.get_rng_state()
    apart = torch.from_numpy(summarize(first).projection - summarize(second).projection)
    assert apart.norm().item() == pytest.approx((first - second).norm().item(), rel=0.15)
    assert torch.equal(torch.get_rng_state(), state)
