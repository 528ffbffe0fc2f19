"""llm-foundry finds the algorithm through its entry point, and builds it from YAML."""

import json
from pathlib import Path

import datasets
import pytest
from llmfoundry.command_utils import train
from llmfoundry.utils.builders import build_algorithm
from omegaconf import OmegaConf
from torch.testing import assert_close

import fixkit
import fixkit_composer
from fixkit.testing import Job, assert_same_weights, plain_loop, samples
from tests.composer_plugin.driver import loader, numbers_fixed, outcome_of, trainer_for, wrap

YAML = """
variables: {tokens: 8}
algorithms:
  fixkit:
    init: {weights: ./base, initialize: ['score.*']}
    loss: {chunk_tokens: '${variables.tokens}'}
    report: false
"""


def trained(algorithm):
    trainer = trainer_for(wrap(samples.llama()), algorithms=[algorithm])
    trainer.fit(train_dataloader=loader(), duration="2ba", device_train_microbatch_size=1)
    return outcome_of(trainer)


@pytest.mark.parametrize("plain", [False, True], ids=["OmegaConf", "dicts"])
def test_the_builder_passes_the_sections_on(plain):
    samples.llama(seed=5).save_pretrained("base")
    config = OmegaConf.create(YAML)
    config = OmegaConf.to_container(config, resolve=True) if plain else config
    algorithm = build_algorithm("fixkit", config["algorithms"]["fixkit"])
    assert type(algorithm) is fixkit_composer.FixKit
    outcome = trained(algorithm)
    assert_same_weights(outcome, plain_loop(Job(model=samples.llama(seed=5), steps=2)))
    assert 8 in numbers_fixed(outcome.report, "loss.chunk_tokens")


@pytest.mark.parametrize("body", ["", "{}"])
def test_an_empty_body_uses_the_config_that_is_found(body):
    Path("fixkit.yaml").write_text("loss: {chunk_tokens: 16}")
    algorithm = build_algorithm("fixkit", OmegaConf.create(f"fixkit: {body}")["fixkit"])
    assert 16 in numbers_fixed(trained(algorithm).report, "loss.chunk_tokens")


def test_a_misspelt_key_fails_in_the_builder():
    with pytest.raises(fixkit.ConfigError, match="chunk_tokens"):
        build_algorithm("fixkit", OmegaConf.create("loss: {chunk_token: 8}"))


RUN = """
max_seq_len: 24
model: {name: hf_causal_lm, pretrained_model_name_or_path: model, pretrained: true,
        trust_remote_code: false}
tokenizer: {name: model}
train_loader:
  name: finetuning
  drop_last: true
  num_workers: 0
  pin_memory: false
  prefetch_factor: null
  persistent_workers: false
  dataset: {hf_name: json, hf_kwargs: {data_dir: data, cache_dir: cache}, split: train,
            max_seq_len: 24, decoder_only_format: true, shuffle: false}
optimizer: {name: decoupled_adamw, lr: 1.0e-2, eps: 1.0e-4, weight_decay: 0}
scheduler: {name: constant_with_warmup, t_warmup: 0ba}
max_duration: 2ba
global_train_batch_size: 4
device_train_microbatch_size: 4
device_eval_batch_size: 4
precision: fp32
seed: 0
progress_bar: false
python_log_level: error
"""


def write_model_and_data():
    tokenizer = samples.tokenizer()
    tokenizer.save_pretrained("model")
    samples.llama().save_pretrained("model")
    Path("data").mkdir()
    rows = [
        {"prompt": "w2 w3", "response": tokenizer.decode(row["input_ids"][:-3])}
        for row in samples.rows(8, ragged=True, targets=[3, 17, 5])
    ]
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tokenizer


def test_a_whole_run_gives_the_update_and_metrics_of_one_large_batch(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # It would count the download.
    write_model_and_data()
    ours = {"algorithms": {"fixkit": {"loss": {"chunk_tokens": 8}}}}
    unpatched, fixed = (
        train(OmegaConf.merge(OmegaConf.create(RUN), changes))
        for changes in ({}, {**ours, "device_train_microbatch_size": 1})
    )
    outcome = outcome_of(fixed)
    assert_same_weights(outcome, outcome_of(unpatched))
    assert len(unpatched.state.train_metric_values) >= 2
    assert_close(
        fixed.state.train_metric_values, unpatched.state.train_metric_values, rtol=1e-5, atol=1e-5
    )
    assert 8 in numbers_fixed(outcome.report, "loss.chunk_tokens")
    assert not outcome.messages("warning")
