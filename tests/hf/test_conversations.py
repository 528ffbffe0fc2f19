"""The Collator on conversations, prompt and completion pairs, and plain text."""

import copy
import json
import pickle
import random

import pytest
import torch
import transformers
from tokenizers import processors
from torch.utils.data import DataLoader

from fixkit import Collator, FixkitError
from tests.hf import chats, tiny
from tests.hf.chats import chat, seen, trained

pytestmark = pytest.mark.filterwarnings("ignore:fixkit")

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WRITTEN_CALL = '<call>{"name": "add", "arguments": {"a": 1}}'
WITH_CALL = [
    {"role": "user", "content": "sum?", "tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "1"},
    {"role": "assistant", "content": "one", "tool_calls": []},
]


def answers(template, messages, **more):
    tokenizer = chats.tokenizer(template)
    return trained(tokenizer, Collator(tokenizer)([{"messages": messages, **more}]))


REWRITES = {
    "trims": str.strip,
    "shouts": lambda text: text.upper().replace("\n\n", "\n"),
    "capitalises": str.capitalize,
}


@pytest.mark.parametrize("name", [name for name in chats.TEMPLATES if name != "words"])
def test_exactly_the_answers_and_their_end_of_turn_tokens_are_trained(name):
    """The words are those that mislead a search: the template's own, and the other turns'."""
    tokenizer = chats.tokenizer(name, adds_bos=True)
    collator = pickle.loads(pickle.dumps(Collator(tokenizer)))
    words = [
        "ab",
        "yes",
        " ",
        "x\n\nx",
        "é😀",
        "assistant",
        "<|end|>",
        "[/INST]",
        "<|open|>user\nx",
    ]
    words.append("<|open|>assistant\nx")
    end = "</s>" if name == "brackets" else "<|end|>"
    for seed in range(25):
        rng = random.Random(seed)
        texts = [
            ["".join(rng.choices(words, k=rng.randint(0, 3))) for _ in range(rng.randint(2, 7))]
            for _ in range(2)
        ]
        samples = [{"messages": chat(*own)} for own in texts]
        before = copy.deepcopy(samples)
        batch = collator(samples)
        assert samples == before
        for at, own in enumerate(texts):
            expected = [REWRITES.get(name, str)(text) + end for text in own[1::2]]
            assert trained(tokenizer, batch, at) == expected, (seed, own)
            if name != "parts":
                expected_text = tokenizer.apply_chat_template(chat(*own), tokenize=False)
                assert seen(tokenizer, batch, at) == expected_text


def test_reasoning_is_trained_only_where_the_template_keeps_it():
    messages = chat("q", "<think>a</think>one", "q", "<think>b</think>two")
    assert answers("forgets", messages) == ["one<|end|>", "<think>b</think>two<|end|>"]


@pytest.mark.parametrize(
    ("name", "end"),
    [("tools", "<|end|>"), ("tools end apart", "<|more|>")],
)
def test_a_tool_call_is_trained_and_its_result_is_not(name, end):
    assert answers(name, WITH_CALL) == [WRITTEN_CALL + end, "one<|end|>"]


def test_each_kind_of_turn_may_have_its_own_end_of_turn_token():
    ends = "'<|more|>' if m.tool_calls else '</s>' if loop.last and m.role == 'assistant'"
    template = chats.turns(
        chats.CALLS, "<|open|>system<|end|>", "{{ " + ends + " else '<|end|>' }}"
    )
    found = answers(template, [*chat("q", ""), *WITH_CALL])
    assert found == ["<|end|>", WRITTEN_CALL + "<|more|>", "one</s>"]


def test_tools_and_a_system_column_reach_the_template():
    tokenizer = chats.tokenizer("tools")
    sample = {"messages": chat("q", "a"), "tools": json.dumps([CALL]), "system": "be brief"}
    text = seen(tokenizer, Collator(tokenizer)([sample]))
    assert text.startswith(json.dumps([CALL]) + "<|open|>system\nbe brief")


def test_options_of_a_sample_reach_the_template():
    template = chats.turns("{{ m.content }}{{ '!' if loud }}")
    assert answers(template, chat("q", "a"), chat_template_kwargs={"loud": True})[0].startswith(
        "a!"
    )


def test_other_ways_to_store_a_conversation_give_the_same_batch():
    collator = Collator(chats.tokenizer())
    messages = chat("q", "one two")
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": " two"}]
    for sample in [
        messages,
        {"messages": json.dumps(messages)},
        {"messages": chat("q", parts), "text": None},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "GPT", "value": "one two"}]},
        {"prompt": messages[:1], "completion": messages[1:]},
        {"prompt": messages[:1], "completion": "one two"},
    ]:
        torch.testing.assert_close(collator([sample]), collator([{"messages": messages}]))


def test_answers_in_a_prompt_or_with_no_weight_are_not_trained():
    tokenizer, messages = chats.tokenizer(), chat("q", "one", "q", "two")
    batch = Collator(tokenizer)([{"prompt": messages[:3], "completion": messages[3:]}])
    assert trained(tokenizer, batch) == ["two<|end|>"]
    messages[3]["weight"] = 0
    assert answers("plain", messages) == ["one<|end|>"]


def test_a_template_without_an_end_of_turn_token_gets_an_eos():
    with pytest.warns(UserWarning, match="EOS is added"):
        assert answers("words", chat("q", "one", "q", "two")) == ["one", "two\n</s>"]


def test_a_conversation_is_rendered_twice_however_long_it_is(monkeypatch):
    tokenizer = chats.tokenizer("tools")
    collator = Collator(tokenizer)
    collator([WITH_CALL])
    render, calls = tokenizer.apply_chat_template, []
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k)
    )
    assert len(trained(tokenizer, collator([WITH_CALL * 100]))) == 200
    assert len(calls) == 2


@pytest.mark.parametrize("adds_bos", [False, True])
def test_pairs_and_text_get_one_bos_at_most_and_one_eos(adds_bos):
    tokenizer, bos = chats.tokenizer(adds_bos=adds_bos), "<s>" * adds_bos
    samples = [{"prompt": "x ", "completion": "ab"}, {"text": "hi"}, {"text": "<s>hi</s>"}]
    batch = Collator(tokenizer)(samples)
    assert [seen(tokenizer, batch, at) for at in range(3)] == [
        *(f"{bos}x ab</s>", f"{bos}hi</s>", "<s>hi</s>")
    ]
    assert trained(tokenizer, batch, 0) == [" ab</s>"]  # One token spans both halves.
    assert trained(tokenizer, batch, 1) == [f"{bos}hi</s>"]


def test_the_eos_that_a_tokenizer_adds_is_trained_after_any_prompt():
    tokenizer = chats.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 1)]
    )
    batch = Collator(tokenizer)([{"prompt": end, "completion": "y"} for end in ("x", "x</s>")])
    assert [trained(tokenizer, batch, at) for at in (0, 1)] == [["y</s>"]] * 2


def test_text_can_still_be_read_but_never_reaches_the_model():
    samples = [{"text": "one", "id": "a"}, {"text": "three", "id": "b"}]
    batch = pickle.loads(pickle.dumps(Collator(chats.tokenizer())(samples)))
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert (batch["text"], batch["id"]) == (["one", "three"], ["a", "b"])


def test_samples_that_have_ids_or_arrays_are_not_tokenized():
    for sample in [{"text": "x", "input_ids": [9]}, {"text": "x", "pixel_values": torch.ones(2)}]:
        torch.testing.assert_close(
            {**Collator(chats.tokenizer())([sample]), "text": 0},
            {**Collator()([sample]), "text": 0},
        )


def test_classes_and_other_kinds_of_model_get_no_copy_of_the_ids():
    tokenizer = chats.tokenizer()
    batch = Collator(tokenizer)([{"text": "one", "label": 1}])
    assert (seen(tokenizer, batch), set(batch)) == ("one", {"input_ids", "attention_mask", "label"})
    assert "labels" not in Collator(tokenizer, model=tiny.bert())(["one"])
    batch = Collator(tokenizer, model=tiny.t5())([{"prompt": "one", "completion": "three"}])
    assert (seen(tokenizer, batch), trained(tokenizer, batch)) == ("one", ["three"])


def test_generate_stops_at_the_end_of_turn_token():
    tokenizer, model = chats.tokenizer(), tiny.llama(vocab_size=chats.VOCAB)
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    forced = {"sequence_bias": [[[end], 100.0]], "max_new_tokens": 3, "do_sample": False}
    collator = Collator(tokenizer, model=model)
    assert model.generate(torch.tensor([[9]]), **forced).tolist() == [[9, end, end, end]]
    with pytest.warns(UserWarning, match="normalize_tokenizer"):
        pickle.loads(pickle.dumps(collator))([chat("q", "a")])
    collator([chat("q", "a")])
    assert model.generate(torch.tensor([[9]]), **forced).tolist() == [[9, end]]


def test_truncation_is_counted_over_workers_and_adds_no_eos():
    tokenizer = chats.tokenizer()
    samples = [{"prompt": "x" * size, "completion": "yy"} for size in (1, 4, 9, 2)]
    collator = Collator(tokenizer, max_length=5)
    with pytest.warns(UserWarning, match="2 of the first 4 samples were truncated to 5 tokens"):
        batch = collator(samples)
    assert [trained(tokenizer, batch, at) for at in range(3)] == [["yy</s>"], ["y"], []]
    assert collator.counts == (4, 2, 9, 1)
    list(DataLoader(samples, batch_size=1, collate_fn=collator, num_workers=2))
    assert collator.counts == (8, 4, 18, 2)


def test_text_is_truncated_to_what_the_model_takes_and_ids_are_not():
    collator = Collator(chats.tokenizer(), model=tiny.llama(max_position_embeddings=6))
    assert collator(["x" * 9])["input_ids"].shape == (1, 6)
    assert collator([[9] * 9])["input_ids"].shape == (1, 9)


def test_an_encoders_text_keeps_its_closing_token_when_it_is_truncated():
    tokenizer = chats.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 1)]
    )
    expected = tokenizer("x" * 9, truncation=True, max_length=5)["input_ids"]
    for model, sample in [
        (tiny.bert(), {"text": "x" * 9}),
        (tiny.t5(), {"prompt": "x" * 9, "completion": "y" * 9}),
    ]:
        collator = Collator(tokenizer, model=model, max_length=5)
        batch = collator([sample])
        assert batch["input_ids"].tolist() == [expected]
        assert collator.counts.truncated == 1
    assert trained(tokenizer, batch) == ["<s>yyyy"]


def test_data_that_never_has_a_label_token_stops():
    collator = Collator(chats.tokenizer(), max_length=4)
    samples = [{"prompt": "a long prompt", "completion": "y"}] * 128
    assert (collator(samples)["labels"] == -100).all()
    with pytest.raises(FixkitError, match="256 of the first 256 samples have no label tokens"):
        collator(samples)


@pytest.mark.parametrize(
    ("template", "sample", "message"),
    [
        (None, chat("q", "a"), "Sample 0: The tokenizer has no chat template"),
        ("plain", WITH_CALL, "Sample 1: .*leaves out the tool call of message 1"),
        ("plain", chat("q", [{"type": "image"}]), "Sample 1: Message 1 .*not text"),
        ("plain", chat("q", 3), "Sample 1: Message 1 .*holds a int"),
        ("plain", [*chat("q"), {"content": "a"}], "Sample 1: Message 1 .*no 'role'"),
        ("plain", [{"role": "user", "text": "q"}], "Sample 1: Message 0 .*no 'content'"),
        ("plain", {"messages": '[{"role": '}, "Sample 1: 'messages' is text, but not JSON"),
        ("plain", {"messages": []}, "Sample 1 has no 'messages'"),
        ("plain", {"text": "\ud800"}, "Sample 1: The tokenizer refuses"),
        (
            chats.turns("{{ raise_exception('no system') if m.role == 'system' else m.content }}"),
            [{"role": "system", "content": "s"}, *chat("q", "a")],
            "Sample 1: .*no system",
        ),
    ],
)
def test_bad_samples_are_named(template, sample, message):
    with pytest.raises(FixkitError, match=message):
        Collator(chats.tokenizer(template))([chat("q", "a"), sample])


def test_a_tokenizer_without_offsets_takes_only_plain_text():
    tokenizer = transformers.ByT5Tokenizer(chat_template=chats.TEMPLATES["plain"])
    assert trained(tokenizer, Collator(tokenizer)(["hi"])) == ["hi</s>"]
    with pytest.raises(FixkitError, match="gives no offsets"):
        Collator(tokenizer)([chat("q", "a")])
