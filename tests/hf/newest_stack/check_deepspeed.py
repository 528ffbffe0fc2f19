"""The Trainer under real DeepSpeed, on two gloo ranks. Name this file to pytest to run it.

It needs an environment of its own: where DeepSpeed is installed, every Trainer imports it.
Shim: `allow_deepspeed_on_cpu`.
"""

import importlib
import os

import pytest
import torch
import torch.nn.functional as F
from accelerate.state import PartialState
from accelerate.utils import DistributedType
from torch import distributed
from torch.testing import assert_close

import fixkit
from fixkit import FixkitError
from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, samples
from fixkit.testing.samples import mean_loss
from tests.cases import Cases, launch
from tests.core.loss.support import TinyLM, batch, statuses
from tests.hf import tiny
from tests.hf.newest_stack import sharded

case = Cases()


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return launch(__name__, tmp_path_factory.mktemp("ranks"))


def allow_deepspeed_on_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    # It would compile C++, for collectives that only inference uses.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def zero(stage):
    """By default, ZeRO-3 does not free parameters as small as these."""
    return {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


def train(stage, job, pretrained=None):
    import deepspeed

    def whole_weights(trainer):
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
            return {key: value.clone() for key, value in trainer.model.state_dict().items()}

    config = {
        "zero_optimization": zero(stage),
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0,
    }
    return sharded.train(job, whole_weights, pretrained, use_cpu=False, deepspeed=config)


@case(2, 3)
def weights_padding_and_loss(stage):
    job, right = sharded.with_weights_and_ragged_samples(CHUNKED, f"tied-{stage}")
    fixed = train(stage, job)
    assert_same_weights(fixed, right)
    assert all("fixed" in fixed.statuses(fix) for fix in ("init", "collate"))
    assert "lm_head" in fixed.topics("loss", "fixed")
    assert fixed.statuses("health") == {"not_needed"}


@case()
def the_padding_of_a_zero_3_partition_is_not_read():
    model = samples.llama()
    model.odd = torch.nn.Parameter(torch.ones(3))  # Rank 1 has one value and one of padding.
    torch.use_deterministic_algorithms(True)  # New memory is filled with NaN.
    try:
        fixed = train(3, Job({"report": False}, model, steps=2))
    finally:
        torch.use_deterministic_algorithms(False)
    (finding,) = (f for f in fixed.report.findings if f.fix == "health")
    assert finding.status == "not_needed"
    assert "NaN" not in finding.seen


@case(2, 3)
def embeddings_grow(stage):
    job, right = sharded.with_added_token(CHUNKED)
    assert_same_weights(train(stage, job), right)


@case(2, 3)
def accumulation_is_right_or_left_with_a_warning(stage):
    settings = {"batch_size": 2, "accumulate": 2, "steps": 2}
    right = plain_loop(Job(**settings), ranks=2)
    assert_same_weights(train(stage, Job(CHUNKED, **settings)), right)
    fixed = train(stage, Job(CHUNKED, loss=mean_loss, **settings))
    assert_same_weights(fixed, train(stage, Job(None, loss=mean_loss, **settings)))
    assert "lm_head" in fixed.topics("loss", "fixed")
    assert tiny.UNWEIGHTED in tiny.warned_of(fixed.report)


def own_loop(stage, config, by_engine):
    """Return the weights after an update, and the report. Rank 1 has no label in one microbatch."""
    import deepspeed

    torch.manual_seed(0)
    model = TinyLM()
    report = config and fixkit.apply(model, config)
    settings = {
        "zero_optimization": zero(stage),
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    for index in range(4):
        ids, labels = batch(2 * index + distributed.get_rank())
        if distributed.get_rank() == 1 and index == 1:
            labels.fill_(-100)
        if distributed.get_rank() == 1 and index == 2:  # Too few tokens to be deferred.
            ids, labels = ids[:1, :3], labels[:1, :3]
        logits = engine(ids)
        assert stage == 2 or index > 0 or model.head.weight.numel() == 0
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        engine.backward(loss) if by_engine else loss.backward()
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [*(p.detach().clone() for p in model.parameters()), logits.argmax(-1)], report


@case((2, False), (3, False), (3, True))
def a_loop_of_one_s_own(stage, by_engine):
    """After ``loss.backward()``, the engine divides the logits' gradient, which must then exist."""
    config = {"loss": {"head": "head", "chunk_tokens": 4}, "report": False}
    weights, report = own_loop(stage, config, by_engine)
    assert_close(weights, own_loop(stage, None, by_engine)[0])
    assert statuses(report) == {"fixed" if by_engine else "not_needed"}


@case()
def a_model_that_zero_3_built():
    base = sharded.saved("base", samples.llama())
    job = sharded.with_added_token(CHUNKED)[0]
    job.rows = samples.rows()
    fixed = train(3, job, base)
    assert_same_weights(fixed, plain_loop(Job(steps=2), ranks=2))
    assert torch.nn.functional.linear is not torch._C._nn.linear
    assert "lm_head" in fixed.topics("loss", "fixed")
    assert ("tokenizer", "tokenizer.grow_embeddings", "uncovered tokens") in tiny.warned_of(
        fixed.report
    )
    with pytest.raises(FixkitError, match="ZeRO-3"):
        train(3, Job({"init": {"weights": base}, "report": False}), base)


@pytest.mark.slow
@pytest.mark.parametrize("name", case)
def test_on_two_ranks(check, name):
    check(name)


if __name__ == "__main__":
    allow_deepspeed_on_cpu()
    sharded.start_ranks()
    case.run()
