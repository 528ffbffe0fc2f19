"""llm-foundry's own training command gives the same run with fixkit, and no warning."""

import copy

import datasets
import pytest
import torch
from llmfoundry.command_utils import train
from llmfoundry.models.mpt import MPTConfig, MPTForCausalLM
from omegaconf import OmegaConf
from torch.testing import assert_close

import fixkit
from tests.composer_plugin.driver import numbers_fixed, outcome_of
from tests.composer_plugin.foundry.test_foundry import RUN, write_model_and_data

MPT = {
    "name": "mpt_causal_lm",
    "d_model": 16,
    "n_heads": 2,
    "n_layers": 1,
    "max_seq_len": 24,
    "attn_config": {"attn_impl": "torch"},
    "loss_fn": "torch_crossentropy",
}


@pytest.mark.parametrize("microbatch", [4, 2])
@pytest.mark.parametrize("model", ["transformers", "MPT"])
def test_a_model(monkeypatch, model, microbatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # It would count the download.
    vocabulary = len(write_model_and_data())

    def trained(settings=None):
        config = OmegaConf.create(RUN)
        config.device_train_microbatch_size = microbatch
        config.accumulate_train_batch_on_tokens = True
        if model == "MPT":
            config.model = {**MPT, "vocab_size": vocabulary}
        if settings is not None:
            config.algorithms = {"fixkit": {"loss": {"chunk_tokens": 8}, **settings}}
        return train(config)

    expected = trained().state.model.state_dict()
    fixed = trained({})
    assert_close(fixed.state.model.state_dict(), expected, rtol=1e-4, atol=1e-5)
    assert not outcome_of(fixed).messages("warning")
    assert 8 in numbers_fixed(outcome_of(fixed).report, "loss.chunk_tokens")
    observed = trained({"mode": "observe"})
    assert_close(observed.state.model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_mpt_is_chunked_with_the_same_gradients(tied):
    torch.manual_seed(0)
    sizes = {key: value for key, value in MPT.items() if key not in ("name", "loss_fn")}
    config = MPTConfig(**sizes, vocab_size=64, tie_word_embeddings=tied, logit_scale=0.5)
    expected, ids = MPTForCausalLM(config), torch.randint(64, (2, 24))
    model = copy.deepcopy(expected)
    report = fixkit.apply(model, {"loss": {"chunk_tokens": 8}})
    for one in (expected, model):
        one(ids, labels=ids).loss.backward()
    assert_close(*([p.grad for p in one.parameters()] for one in (model, expected)))
    assert 8 in numbers_fixed(report, "loss.chunk_tokens")
