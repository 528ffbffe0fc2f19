"""The Trainer under real FSDP2 and FSDP1, on two gloo ranks.

Shim: `allow_fsdp_on_cpu`, since Accelerate otherwise runs DDP there without a word. FSDP1's
`sync_module_states` is off, as torch refuses it on a CPU.
"""

import functools
import os

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, ranks, samples
from tests.cases import Cases, launch
from tests.hf.newest_stack import sharded

case = Cases()


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return launch(__name__, tmp_path_factory.mktemp("ranks"))


def allow_fsdp_on_cpu():
    unpatched = AcceleratorState.__init__

    @functools.wraps(unpatched)
    def construct(state, *args, fsdp_plugin=None, **kwargs):
        unpatched(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = construct
    os.environ["ACCELERATE_USE_FSDP"] = "true"


def train(version, job, pretrained=None, **fsdp):
    def whole_weights(trainer):
        assert isinstance(trainer.model, FSDPModule if version == 2 else FullyShardedDataParallel)
        return get_model_state_dict(trainer.model, options=StateDictOptions(full_state_dict=True))

    config = {"version": version, "sync_module_states": False, **fsdp}
    return sharded.train(job, whole_weights, pretrained, fsdp=True, fsdp_config=config)


@case(2, 1)
def unequal_ranks_give_the_update_of_one_batch(version):
    ranks.unequal_ranks_give_the_update_of_one_batch(functools.partial(train, version), "fsdp")


@case()
def sharded_checkpoints_resume():
    # FSDP2 only: on a CPU, FSDP1 resumes to other weights even without fixkit.
    run = functools.partial(train, 2, state_dict_type="SHARDED_STATE_DICT")
    ranks.checkpoints_resume_with_and_without_fixkit(run, "fsdp")


@case(2, 1)
def weights_padding_and_chunked_loss(version):
    job, right = sharded.with_weights_and_ragged_samples(CHUNKED, f"tied-{version}")
    fixed = train(version, job)
    assert_same_weights(fixed, right)
    assert all("fixed" in fixed.statuses(fix) for fix in ("init", "collate", "loss"))
    assert not fixed.messages("warning")


@case(2, 1)
def embeddings_grow(version):
    job, right = sharded.with_added_token(CHUNKED)
    assert_same_weights(train(version, job), right)


@case(2, 1)
def fp16_weights_train_under_a_scaler(version):
    def job(config, dtype):
        return Job(config, samples.llama().half().to(dtype), scaler=True, steps=2)

    config = {"report": False, "loss": False, "precision": {"exact_buffers": False}}
    fixed = train(version, job(config, torch.float16))
    assert "fixed" in fixed.statuses("precision")
    assert_same_weights(fixed, train(version, job(None, torch.float32)))


@case("init.weights", "added token")
def cpu_ram_efficient_loading(need):
    if need == "added token":
        job, right = sharded.with_added_token(CHUNKED)
    else:
        weights = {"weights": sharded.saved("other", samples.llama(3))}
        job = Job({**CHUNKED, "init": weights}, steps=2)
        right = plain_loop(Job(model=samples.llama(3), steps=2), ranks=2)
    base = sharded.saved("base", samples.llama())
    assert_same_weights(train(2, job, base, cpu_ram_efficient_loading=True), right)


@pytest.mark.slow
@pytest.mark.parametrize("name", case)
def test_on_two_ranks(check, name):
    check(name)


if __name__ == "__main__":
    allow_fsdp_on_cpu()
    sharded.start_ranks()
    case.run()
