"""What the model receives, on unpatched Ludwig and with fixkit."""

import math

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.ludwig_plugin import tiny
from tests.ludwig_plugin.tiny import CHAT, ROWS

SMOL = pytest.param("smol", marks=pytest.mark.slow)
TEMPLATES = {
    "falcon": "User: {question}\nBot: ",
    "gpt2": "<|endoftext|>Be brief.<|endoftext|>{question} ",
    "llama": "<s>[INST] {question} [/INST]",
    "qwen": CHAT,
    "smol": CHAT,
}


def plain(words, text):
    return words.encode(text, add_special_tokens=False)


def expected(words, template, rows=ROWS):
    """Each sample's prompt and response, by the tokenizer alone. The template has any BOS."""
    return [
        (plain(words, template.format(question=q)), [*plain(words, a), words.eos_token_id])
        for q, a in zip(rows["question"], rows["answer"], strict=True)
    ]


def as_samples(pairs):
    return [(prompt + response, [-100] * len(prompt) + response) for prompt, response in pairs]


def run(settings, fixes=tiny.QUIET, rows=ROWS):
    model, report = tiny.build(settings, fixes)
    with tiny.recording() as seen:
        stats, *_ = tiny.train(model, rows)
    return model, report, seen, stats.training["answer"]["loss"][0]


def one_step_without_padding(base, pairs):
    model = transformers.AutoModelForCausalLM.from_pretrained(base).train()
    total = 0
    for ids, labels in as_samples(pairs):
        logits = model(torch.tensor([ids])).logits[0, :-1]
        total += F.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
    (total / sum(len(response) for _, response in pairs)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model.state_dict()


@pytest.mark.parametrize("shape", ["falcon", "gpt2", "llama", "qwen", SMOL])
def test_training_evaluation_and_prediction_get_whole_samples(base, shape):
    settings = tiny.config(base(shape), TEMPLATES[shape], generation={"max_new_tokens": 2})
    words = tiny.tokenizer(shape)
    pairs = expected(words, TEMPLATES[shape])
    if shape in ("falcon", "qwen"):
        with pytest.raises(TypeError, match="must be Tensor, not bool"):
            run(settings, None)
    else:
        unpatched = run(settings, None)[2].rows()
        assert unpatched != as_samples(pairs)
        if shape == "smol":  # The system and user turns are gone.
            assert words.decode(unpatched[1][0]).endswith(
                "<|endoftext|><|im_start|>assistant\nFour<|im_end|>"
            )

    model, report, seen, _ = run(settings)
    assert seen.rows() == as_samples(pairs)
    batch = seen.batches[0]
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    right = one_step_without_padding(base(shape), pairs)
    torch.testing.assert_close(tiny.weights(model), right, rtol=1e-4, atol=1e-5)
    with tiny.recording() as seen:
        tiny.responses(model)
        model.evaluate(ROWS.copy())
    assert seen.prompts == 2 * [prompt for prompt, _ in pairs]
    assert tiny.found(report, "fixed")
    assert {f.fix for f in report.findings if f.status == "warning"} <= {"health"}  # It is random.


@pytest.mark.parametrize("ending", ["<|endoftext|>", "<|endoftext|>\n"])
def test_a_response_that_ends_in_eos_keeps_its_answer_and_has_one_eos(tmp_path, ending):
    words = tiny.tokenizer("gpt2")
    words.pad_token = words.eos_token
    settings = tiny.config(tiny.save_base(tmp_path / "base", "gpt2", words))
    rows = ROWS.assign(answer=ROWS["answer"] + ending)
    _, labels = run(settings, None, rows)[2].rows()[1]
    assert "Four" not in words.decode([label for label in labels if label >= 0])
    _, report, seen, _ = run(settings, rows=rows)
    assert seen.rows() == as_samples(expected(words, "{question}"))
    assert "pad token in response" in tiny.topics(report, "fixed", "collate")


def test_no_ordinary_token_is_taken_for_padding(tmp_path):
    """With no pad token, Ludwig 0.10 takes id 0, which here is "!"."""
    backend = tiny.tokenizer("qwen").backend_tokenizer
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    base = tiny.save_base(tmp_path / "base", "qwen", words)
    rows = ROWS.assign(question="!Hi! " + ROWS["question"], answer=ROWS["answer"] + "!")
    model, report, *_ = run(tiny.config(base), rows=rows)
    right = one_step_without_padding(base, expected(words, "{question}", rows))
    torch.testing.assert_close(tiny.weights(model), right, rtol=1e-4, atol=1e-5)
    assert ("ordinary token as pad" in tiny.topics(report, "fixed")) == tiny.IS_OLD


def test_packed_samples_give_the_step_of_separate_ones(base):
    words, rows = tiny.tokenizer("qwen"), ROWS.assign(question=[40 * "x", "a", "bb", "ccc"])
    fixes = {"collate": {"pack": True}, "loss": {"chunk_tokens": 4}, **tiny.QUIET}
    model, report, *_ = run(tiny.config(base("qwen")), fixes, rows)
    right = one_step_without_padding(base("qwen"), expected(words, "{question}", rows))
    torch.testing.assert_close(tiny.weights(model), right, rtol=1e-4, atol=1e-5)
    assert "collate.pack" in tiny.settings_of(report, "fixed", "collate")


def test_text_before_bos_is_kept(base):
    words, template = tiny.tokenizer("healthy"), "Be brief.<s>{question}"
    settings = tiny.config(base("healthy"), template)
    assert words.decode(run(settings, None)[2].rows()[1][0]) == "<s>Two and two?Four</s>"
    _, report, seen, _ = run(settings)
    assert seen.rows() == as_samples(expected(words, template))
    assert "text before BOS" in tiny.topics(report, "fixed", "tokenizer")


def test_a_bos_that_opens_the_answer_is_text_where_the_tokenizer_adds_none(base):
    rows = ROWS.assign(answer="<s>bot: " + ROWS["answer"])
    seen = run(tiny.config(base("healthy")), rows=rows)[2]
    assert seen.rows() == as_samples(expected(tiny.tokenizer("healthy"), "{question}", rows))


def test_a_recurrent_model_that_ignores_its_mask_is_padded_on_the_right(tmp_path):
    words, base = tiny.tokenizer("healthy"), str(tmp_path / "base")
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=len(words), hidden_size=16, num_hidden_layers=2)
    rwkv = transformers.RwkvForCausalLM(config)
    for parameter in rwkv.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    rwkv.save_pretrained(base)
    words.save_pretrained(base)
    right = one_step_without_padding(base, expected(words, "{question}"))
    unpatched = tiny.weights(run(tiny.config(base), None)[0])
    assert not torch.allclose(unpatched["head.weight"], right["head.weight"], atol=1e-4)
    model, report, *_ = run(tiny.config(base))
    torch.testing.assert_close(tiny.weights(model), right, rtol=1e-4, atol=1e-5)
    assert "right padding" in tiny.topics(report, "fixed", "collate")


@pytest.fixture
def padded_with_two(tmp_path):
    """A tokenizer that prepends BOS, and whose pad id is not 0."""
    words = tiny.tokenizer("llama")
    words.pad_token = words.eos_token
    return words, tiny.config(tiny.save_base(tmp_path / "base", "llama", words))


def test_each_section_turns_off_its_own_changes(padded_with_two):
    words, settings = padded_with_two

    def faults(fixes):
        _, report, seen, _ = run(settings, fixes and {**fixes, **tiny.QUIET})
        batch = seen.batches[0]
        unmasked = ((batch["input_ids"] == 0) & (batch["attention_mask"] == 1)).any()
        found = {"collate": unmasked, "tokenizer": (batch["labels"] == words.bos_token_id).any()}
        for fix in found if report else ():
            assert bool(tiny.found(report, "fixed", fix)) != found[fix]
        return {fix for fix in found if found[fix]}, batch

    unpatched, before = faults(None)
    assert unpatched == {"collate", "tokenizer"}
    assert faults({"loss": True})[0] == set()
    assert faults({"collate": False})[0] == {"collate"}
    assert faults({"tokenizer": False})[0] == {"tokenizer"}
    torch.testing.assert_close(faults({"collate": False, "tokenizer": False})[1], before)


def test_a_tokenizer_that_appends_eos_puts_none_between_prompt_and_response(tmp_path):
    words = tiny.tokenizer("healthy", "<s> $A </s>")
    settings = tiny.config(tiny.save_base(tmp_path / "base", "healthy", words))
    assert run(settings, None)[2].rows()[0][0].count(words.eos_token_id) == 3
    assert run(settings)[2].rows() == as_samples(expected(words, "<s>{question}"))


def test_prompts_that_fill_the_limit_leave_room_for_the_response(base):
    words, template = tiny.tokenizer("healthy"), "<s>" + 30 * "x" + "{question}"
    limit = {"preprocessing": {"global_max_sequence_length": 40}}
    settings = tiny.config(base("healthy"), template, **limit)
    rows = ROWS.assign(question=ROWS["question"] + 8 * "y", answer=[*ROWS["answer"][:3], 30 * "z"])
    assert math.isnan(run(settings, None, rows)[3])

    _, report, seen, loss = run(settings, rows=rows)
    assert math.isfinite(loss)
    texts = [words.decode(ids) for ids, _ in seen.rows()]
    assert texts[1] == "<s>" + 14 * "x" + "Two and two?yyyyyyyyFour</s>"
    assert texts[3] == "<s> way is up?yyyyyyyy" + 20 * "z"
    assert "long prompt" in tiny.topics(report, "fixed", "collate")
    assert "long response" in tiny.topics(report, "warning", "collate")


def test_a_limit_of_a_feature_is_kept_and_reported(base):
    settings = tiny.config(base("healthy"))
    settings["input_features"][0]["preprocessing"] = {"max_sequence_length": 6}
    _, report, seen, _ = run(settings)
    assert seen.rows() == run(settings, None)[2].rows()
    assert "2 prompts" in tiny.messages(report, "warning", "collate")


def test_prediction_needs_no_unk_token(tmp_path):
    words = tiny.tokenizer("healthy")
    words.unk_token = None
    settings = tiny.config(tiny.save_base(tmp_path / "base", "healthy", words))
    rows = pd.DataFrame({"question": ["Sky?", None]})
    with pytest.raises(ValueError, match=r"missing.value.strategy"):
        tiny.responses(run(settings, None)[0], rows)
    model, report, *_ = run(settings)
    with tiny.recording() as seen:
        tiny.responses(model, rows)
        tiny.responses(model, rows)
    assert [words.decode(prompt) for prompt in seen.prompts] == 2 * ["Sky?", "<UNK>"]
    assert "no UNK" in tiny.topics(report, "fixed", "tokenizer")


@pytest.mark.parametrize(
    ("question", "new_tokens"),
    [("Longer than any in training?", 4), ("Which way is up?", tiny.CONTEXT)],
    ids=["a long prompt", "an answer as long as the context"],
)
def test_prediction_cuts_no_prompt_that_fits(base, question, new_tokens):
    words = tiny.tokenizer("healthy")
    settings = tiny.config(base("healthy"), generation={"max_new_tokens": new_tokens})
    prompts = []
    for fixes in (None, tiny.QUIET):
        model = run(settings, fixes)[0]
        with tiny.recording() as seen:
            tiny.responses(model, pd.DataFrame({"question": [question]}))
        prompts.append(words.decode(seen.prompts[0]))
    assert prompts[0] != prompts[1] == question


def test_a_prompt_past_the_context_keeps_its_bos_and_its_end(base):
    words, (model, report, *_) = tiny.tokenizer("llama"), run(tiny.config(base("llama")))
    with tiny.recording() as seen:
        tiny.responses(model, pd.DataFrame({"question": [300 * "x" + "Sky?"]}))
    assert words.decode(seen.prompts[0]) == "<s>" + 99 * "x" + "Sky?"
    assert "max_new_tokens" in tiny.topics(report, "warning")


def test_batch_size_tuning_needs_no_bos_and_is_not_taken_for_training(base):
    rows = pd.concat([ROWS] * 3, ignore_index=True)
    limit = {"preprocessing": {"global_max_sequence_length": 22}}

    def settings(batch_size):
        trainer = {"batch_size": batch_size, "max_batch_size": 1, "eval_batch_size": "auto"}
        return tiny.config(base("falcon"), trainer=trainer, **limit)

    with pytest.raises(TypeError, match="must be Tensor, not bool"):
        run(settings("auto"), None, rows)
    tuned, report, seen, _ = run(settings("auto"), rows=rows)
    given, same, *_ = run(settings(1), rows=rows)
    assert len(seen.batches) > len(rows)
    torch.testing.assert_close(tiny.weights(tuned), tiny.weights(given))
    assert sorted(str(report).splitlines()) == sorted(str(same).splitlines())
