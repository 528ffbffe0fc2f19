"""In a run, the tokenizer fix changes only what would raise, or what the user asked for."""

import copy
import pickle

import datasets
import peft
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fixkit
from fixkit.fixes.tokenizer.missing_pad import PADDING_METHOD
from tests.hf import tiny
from tests.hf.test_tokenizer import TURNS, build, state, words

CONFIG = {"report": False, "loss": False}
NEW = tiny.VOCAB


def outcomes(report):
    found = (f for f in report.findings if f.fix == "tokenizer" and f.status != "not_needed")
    return {(f.status, f.effect, f.setting.removeprefix("tokenizer.")) for f in found}


def trained(trainer, config=CONFIG, **options):
    """Train, with fixkit unless ``config`` is None. Return the weights and the outcomes."""
    report = None if config is None else fixkit.apply(trainer, config)
    trainer.train(**options)
    return trainer.model.state_dict(), report and outcomes(report)


def trainer_of(model, args=None, **more):
    return tiny.trainer(model, args={"max_steps": 2, **(args or {})}, **more)


@pytest.mark.parametrize("mode", ["fix", "exact", "observe"])
def test_a_pair_that_disagrees_but_raises_nothing_is_left_as_it_is(mode):
    tokenizer, model = words(prepend_bos=True, bos="<s>", unk=None), build(eos_token_id=7)
    tokenizer.add_tokens(["<x>"])
    tokenizer.chat_template = "{{ bos_token }} " + TURNS
    tokenizer("a b", truncation=True, max_length=5)
    before = state(tokenizer, model), tokenizer.backend_tokenizer.to_str()
    report = fixkit.apply(model, {**CONFIG, "mode": mode}, tokenizer=tokenizer)
    assert (state(tokenizer, model), tokenizer.backend_tokenizer.to_str()) == before
    assert tokenizer.pad_token is None
    assert not outcomes(report)
    assert b"fixkit" not in pickle.dumps((tokenizer, model))
    assert pickle.loads(pickle.dumps(tokenizer)).encode("a") == copy.deepcopy(tokenizer).encode("a")


@pytest.mark.parametrize("mode", ["fix", "exact"])
def test_keys_that_the_user_wrote_apply_within_the_mode(mode):
    keys = ("fill_special_tokens", "align_ids", "stop_at_end_of_turn", "grow_embeddings")
    tokenizer, model = words(), build(eos_token_id=7)
    tokenizer.add_tokens(["<x>"])
    tokenizer.chat_template = TURNS
    right = copy.deepcopy((tokenizer, model))
    if mode == "fix":
        fixkit.normalize_tokenizer(*right)
    config = {**CONFIG, "mode": mode, "tokenizer": dict.fromkeys(keys, True)}
    report = fixkit.apply(model, config, tokenizer=tokenizer)
    assert state(tokenizer, model) == state(*right)
    expected = ("fixed", "changed_result") if mode == "fix" else ("warning", "none")
    assert outcomes(report) == {(*expected, key) for key in keys}


def test_a_pad_token_is_set_when_the_tokenizer_is_asked_to_pad():
    tokenizer = words()
    assert hasattr(type(tokenizer), PADDING_METHOD), "transformers has renamed this method"
    report = fixkit.apply(build(), CONFIG, tokenizer=tokenizer)
    with pytest.raises(ValueError, match="nonsense"):
        tokenizer("a", padding="nonsense")
    assert tokenizer.pad_token is None
    assert tokenizer(["a", "a b"], padding=True)["input_ids"] == [[6, 0], [6, 7]]
    assert outcomes(report) == {("fixed", "rescued", "fill_special_tokens")}
    assert PADDING_METHOD not in vars(tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_sets_the_pad_token_too(start):
    tokenizer = words()
    report = fixkit.apply(build(), CONFIG, tokenizer=tokenizer)
    rows, collate = [{"input_ids": [6]}, {"input_ids": [6, 7]}], tokenizer.pad
    loader = DataLoader(rows, 2, collate_fn=collate, num_workers=1, multiprocessing_context=start)
    assert [batch["input_ids"] for batch in loader] == [[[6, 0], [6, 7]]]
    assert outcomes(report) == {("fixed", "rescued", "fill_special_tokens")}


class PadsItself:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, samples):
        ids = [torch.tensor(sample["input_ids"]) for sample in samples]
        padded = pad_sequence(ids, True, self.tokenizer.pad_token_id)
        return {"input_ids": padded, "labels": pad_sequence(ids, True, -100)}


def masks_by_id(tokenizer):
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


@pytest.mark.parametrize(("kind", "workers"), [(PadsItself, 0), (masks_by_id, 0), (masks_by_id, 1)])
def test_a_run_with_no_pad_token_trains_as_one_that_has_its_own(kind, workers):
    def make(pad):
        tokenizer = tiny.tokenizer(pad)
        rows = [{"input_ids": row["input_ids"]} for row in tiny.rows(ragged=True)]
        args = {"dataloader_num_workers": workers if not pad else 0}
        return trainer_of(tiny.llama(), args, data_collator=kind(tokenizer), train_dataset=rows)

    report = fixkit.apply(observed := make(False), {**CONFIG, "mode": "observe"})
    with pytest.raises((ValueError, TypeError), match=r"padding token|NoneType"):
        observed.train()
    assert outcomes(report) == {("warning", "none", "fill_special_tokens")}
    assert observed.data_collator.tokenizer.pad_token is None
    weights, found = trained(trainer := make(False))
    torch.testing.assert_close(weights, trained(make(True), None)[0])
    assert found == {("fixed", "rescued", "fill_special_tokens")}
    assert trainer.data_collator.tokenizer.pad_token == "</s>"


def test_a_bos_that_would_be_masked_as_padding_gets_a_warning():
    tokenizer = words(prepend_bos=True, bos="<s>", unk=None)

    def collate(samples):
        ids = pad_sequence(samples, True, tokenizer.pad_token_id)
        return {"input_ids": ids, "attention_mask": ids.ne(tokenizer.pad_token_id)}

    session = fixkit.Session(CONFIG)
    run = session.describe(build(), tokenizer=tokenizer)
    session.fix(run)
    session.wrap_loader(run, DataLoader([], collate_fn=collate))
    assert tokenizer.pad_token == "<s>"
    assert ("warning", "none", "add_pad_token") in outcomes(session.report)


def test_a_collator_with_a_pad_id_to_fall_back_on_keeps_it():
    tokenizer = tiny.tokenizer(pad=False)

    def collate(samples):
        ids = [torch.tensor(sample["input_ids"]) for sample in samples]
        padded = pad_sequence(ids, True, tokenizer.pad_token_id or 9)
        return {"input_ids": padded, "labels": padded}

    trainer = trainer_of(tiny.llama(), data_collator=collate, processing_class=tokenizer)
    assert not trained(trainer)[1]
    assert tokenizer.pad_token is None


def test_a_collator_that_only_compares_with_a_missing_pad_id_keeps_its_result():
    def make():
        tokenizer = tiny.tokenizer(pad=False)

        def collate(samples):
            pad = tokenizer.pad_token_id
            ids = torch.tensor([[*sample["input_ids"][:3], 2, 5] for sample in samples])
            labels = ids.clone()
            labels[ids == pad] = -100
            return {"input_ids": ids, "labels": labels}

        return trainer_of(tiny.llama(), data_collator=collate, processing_class=tokenizer)

    weights, found = trained(make())
    torch.testing.assert_close(weights, trained(make(), None)[0])
    assert not found


@pytest.mark.parametrize("key", ["fill_special_tokens", "grow_embeddings"])
def test_an_error_in_the_users_own_step_names_the_key_that_ends_it(key):
    def make():
        tokenizer = tiny.tokenizer(pad=key == "grow_embeddings")
        tokenizer.add_tokens(["<new>"] if key == "grow_embeddings" else [])

        class Own(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                ids = inputs["input_ids"]
                labels = torch.full_like(ids, len(tokenizer) - 1)
                return model(ids, ids.ne(tokenizer.pad_token_id), labels=labels).loss

        more = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
        return tiny.trainer(tiny.llama(), Own, {"max_steps": 1}, **more)

    report = fixkit.apply(trainer := make(), CONFIG)
    with pytest.raises((TypeError, IndexError)):
        trainer.train()
    assert outcomes(report) == {("warning", "none", key)}
    assert ("fixed", "changed_result", key) in trained(
        make(), {**CONFIG, "tokenizer": {key: True}}
    )[1]


def classifier_trainer(config_pad, pads_with, batch_size=4):
    def collate(samples):
        ids = [torch.tensor(sample["input_ids"]) for sample in samples]
        mask = pad_sequence([torch.ones_like(each) for each in ids], True)
        labels = torch.tensor([len(each) % 2 for each in ids])
        return {
            "input_ids": pad_sequence(ids, True, pads_with),
            "attention_mask": mask,
            "labels": labels,
        }

    collate.tokenizer = tiny.tokenizer()
    model = transformers.LlamaForSequenceClassification(tiny.llama().config)
    model.config.pad_token_id = config_pad
    rows = [
        {"input_ids": [*range(5, 8 + index), 0, 4][: -1 - (batch_size > 1)]} for index in range(8)
    ]
    args = {"per_device_train_batch_size": batch_size}
    return trainer_of(model, args, data_collator=collate, train_dataset=rows)


@pytest.mark.parametrize(
    ("setup", "expected"),
    [((2, 2), set()), ((None, 0, 1), set()), ((2, 0), {("warning", "none", "align_ids")})],
)
def test_a_classifier_that_runs_keeps_its_pad_id(setup, expected):
    weights, found = trained(classifier_trainer(*setup))
    torch.testing.assert_close(weights, trained(classifier_trainer(*setup), None)[0])
    assert found == expected


def test_a_classifier_with_no_pad_id_gets_the_one_that_its_batches_have():
    for trainer, config in [
        (classifier_trainer(None, 0), None),
        (classifier_trainer(None, 2), CONFIG),
    ]:
        with pytest.raises(ValueError, match="no padding token"):
            trained(trainer, config)
    weights, found = trained(classifier_trainer(None, 0))
    torch.testing.assert_close(weights, trained(classifier_trainer(0, 0), None)[0])
    assert found == {("fixed", "rescued", "align_ids")}


def test_an_encoder_decoder_gets_a_pad_id_when_it_shifts_its_labels():
    model, ids = tiny.t5(), torch.tensor([[5, 6]])
    model.config.pad_token_id = None
    with pytest.raises(ValueError, match="pad_token_id"):
        model(ids, labels=ids)
    fixkit.apply(model, CONFIG, tokenizer=tiny.tokenizer())
    model(ids, decoder_input_ids=ids)
    assert model.config.pad_token_id is None
    model(ids, labels=ids)
    assert model.config.pad_token_id == 0


def test_data_that_ends_where_generation_goes_on_gets_a_warning():
    for last, expected in [(3, {("warning", "none", "stop_at_end_of_turn")}), (2, set())]:
        tokenizer, rows = words(pad="<unk>"), [{"input_ids": [4, last], "labels": [4, last]}] * 8
        tokenizer.chat_template = TURNS
        trainer = trainer_of(build(), train_dataset=rows, processing_class=tokenizer)
        assert trained(trainer)[1] == expected
        assert trainer.model.generation_config.eos_token_id == 2


def added_token_trainer(column=None, kind=list, lora=False):
    """Return a trainer whose tokenizer has a token too many, which ``column`` holds."""
    tokenizer, rows, model = tiny.tokenizer(), tiny.rows(), tiny.llama()
    tokenizer.add_tokens(["<new>"])
    for row in rows if column else ():
        row[column][-2] = NEW
    if lora:
        saved = ["embed_tokens", "lm_head"]
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=saved)
        )
    args = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    return trainer_of(model, args, train_dataset=kind(rows), processing_class=tokenizer)


@pytest.mark.parametrize(
    "setup",
    [
        ("input_ids",),
        ("labels",),
        ("labels", datasets.Dataset.from_list),
        ("input_ids", list, True),
    ],
)
def test_a_token_that_is_used_gets_an_embedding_and_the_run_resumes(setup):
    with pytest.raises(IndexError):
        trained(added_token_trainer(*setup), None)
    right = added_token_trainer(*setup)
    fixkit.normalize_tokenizer(right.processing_class, right.model)
    expected = trained(right, None)[0]
    for options in ({}, {"resume_from_checkpoint": "output/checkpoint-2"}):
        weights, found = trained(added_token_trainer(*setup), **options)
        torch.testing.assert_close(weights, expected)
        assert found == {("fixed", "rescued", "grow_embeddings")}


@pytest.mark.parametrize("first", [None, "default", "asked"])
@pytest.mark.parametrize("second", ["default", "asked"])
def test_with_an_unused_token_a_resumed_run_takes_its_checkpoints_shapes(first, second):
    configs = {
        None: None,
        "default": CONFIG,
        "asked": {**CONFIG, "tokenizer": {"grow_embeddings": True}},
    }
    whole = trained(added_token_trainer(), configs[first])[0]
    assert len(whole["lm_head.weight"]) == NEW + (first == "asked")
    options = {"resume_from_checkpoint": "output/checkpoint-2"}
    torch.testing.assert_close(trained(added_token_trainer(), configs[second], **options)[0], whole)
