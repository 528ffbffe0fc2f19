"""Saves, resumes and converted checkpoints in a Trainer on two gloo ranks."""

import pytest
import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing import assert_close

import fixkit
from tests.cases import Cases, launch
from tests.hf import tiny
from tests.hf.newest_stack import sharded
from tests.hf.newest_stack.test_fsdp import allow_fsdp_on_cpu
from tests.hf.test_checkpoint import SAVES, found, lora, mixtral, train

case = Cases()


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return launch(__name__, tmp_path_factory.mktemp("ranks"))


def under_fsdp(model, folder, resume=None):
    fsdp = {"version": 2, "state_dict_type": "FULL_STATE_DICT"}
    args = {**SAVES, "output_dir": folder, "fsdp": True, "fsdp_config": fsdp}
    with sharded._fresh_accelerate():
        return train(model, resume=resume, args={**args, "max_steps": 3 if resume else 2})[1]


def build(kind):
    return lora(tiny.llama()) if kind == "lora" else tiny.llama(tie_word_embeddings=True)


@case("tied", "lora")
def a_healthy_run_has_no_warning(kind):
    report = under_fsdp(build(kind), kind)
    assert not found(report)
    assert distributed.get_rank() or "contents" in found(report, "not_needed")
    distributed.barrier()
    assert not found(under_fsdp(build(kind), kind, f"{kind}/checkpoint-2"))


@case(True, False)
def fsdp1_has_no_warning(use_orig_params):
    # On a CPU the Trainer's save crashes in FSDP1 even without fixkit, so this calls the hooks.
    model = FullyShardedDataParallel(
        build("tied"), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    session = fixkit.Session({"report": False})
    arguments = {"run": session.describe(model), "checkpoint": model.state_dict()}
    session.plugins.hook.fixkit_check_saved(**arguments)
    session.plugins.hook.fixkit_check_restored(**arguments)
    assert not found(session.report)


@case()
def embeddings_outside_the_adapter():
    model = lora(tiny.llama())
    model.get_input_embeddings().requires_grad_()
    assert "embed_tokens" in found(under_fsdp(model, "outside"))["contents"].seen


@case()
def experts_load_into_shards():
    reference = mixtral()
    reference.save_pretrained("experts")  # The first rank writes it.
    distributed.barrier()
    with torch.device("meta"):
        model = type(reference)(reference.config)
    for part in (*model.model.layers, model):
        fully_shard(part)
    fixkit.load_weights(model, "experts")
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_close(whole, reference.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", case)
def test_on_two_ranks(check, name):
    check(name)


if __name__ == "__main__":
    allow_fsdp_on_cpu()
    sharded.start_ranks()
    case.run()
