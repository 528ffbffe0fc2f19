"""Run by test_run.py as `fixkit run composer`, on two gloo ranks. Only two scenarios name fixkit.

FSDP runs through the shims ``cuda_is_the_cpu`` and ``make_gloo_average``.
"""

from functools import partial

from composer.utils import dist
from torch.testing import assert_close

from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, samples
from tests.composer_plugin.driver import loader, numbers_fixed, outcome_of, trainer_for, wrap
from tests.composer_plugin.scenarios import logits_of, on_meta, right_logits, run_all, sharded


def trained(trainer, rows=None):
    trainer.fit(train_dataloader=loader(rows), duration="2ba", device_train_microbatch_size=2)
    return outcome_of(trainer)


def ragged_samples_train_with_the_config_file():
    rows = samples.rows(ragged=True)
    outcome = trained(trainer_for(wrap(samples.llama())), rows)
    assert_same_weights(outcome, plain_loop(Job(rows=rows, steps=2), ranks=2))
    assert 16 in numbers_fixed(outcome.report, "loss.chunk_tokens")


def a_fixkit_in_the_list_is_the_only_one():
    trainer = trainer_for(wrap(samples.llama()), CHUNKED)
    outcome = trained(trainer)
    assert len(trainer.state.algorithms) == 1
    assert_same_weights(outcome, plain_loop(Job(steps=2), ranks=2))
    assert 8 in numbers_fixed(outcome.report, "loss.chunk_tokens")


def added_tokens_get_embeddings():
    tokenizer, rows = samples.tokenizer(), samples.rows()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<user>"]})
    for row in rows:
        row["input_ids"][0] = samples.VOCAB
    outcome = trained(trainer_for(wrap(samples.llama(), tokenizer)), rows)
    assert {256, 257} <= numbers_fixed(outcome.report, "tokenizer.grow_embeddings")
    clone = samples.llama()
    clone.resize_token_embeddings(samples.VOCAB + 1, mean_resizing=False)
    for table in (clone.lm_head, clone.model.embed_tokens):
        table.weight.data[-1] = table.weight.data[:-1].mean(0)
    assert_same_weights(outcome, plain_loop(Job(model=clone, rows=rows, steps=2), ranks=2))


def init_weights_reach_a_meta_model_with_no_fsdp():
    config = {**CHUNKED, "init": {"weights": samples.llama().state_dict()}}
    outcome = trained(trainer_for(wrap(on_meta()), config))
    assert_same_weights(outcome, plain_loop(Job(steps=2), ranks=2))


def the_scripts_own_load_works(version, loading_ranks):
    for tied in (False, True):
        normal, model = samples.llama(tie_word_embeddings=tied), on_meta(tied)
        if dist.get_global_rank() in loading_ranks:
            model.load_state_dict(normal.state_dict())
        trainer = sharded(
            model,
            version,
            options={"sync_module_states": True}
            if version == 1 and len(loading_ranks) == 1
            else {},
        )
        assert_close(logits_of(trainer), right_logits(normal))
        outcome = trained(trainer)
        assert_same_weights(outcome, plain_loop(Job(model=normal, steps=2), ranks=2))
        assert not outcome.messages("warning"), outcome.report


SCENARIOS = {
    each.__name__: each
    for each in (
        ragged_samples_train_with_the_config_file,
        a_fixkit_in_the_list_is_the_only_one,
        added_tokens_get_embeddings,
        init_weights_reach_a_meta_model_with_no_fsdp,
    )
}
for version in (2, 1):
    for name, ranks in (("every_rank", [0, 1]), ("rank_0", [0])):
        scenario = partial(the_scripts_own_load_works, version, ranks)
        SCENARIOS[f"the_scripts_own_load_on_{name}-fsdp{version}"] = scenario

if __name__ == "__main__":
    dist.initialize_dist("cpu", timeout=60)
    run_all(SCENARIOS)
