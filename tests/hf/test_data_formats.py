"""The Collator on Alpaca's rows, ShareGPT's tool calls, and templates that drop tools."""

import json

import datasets
import pytest

import fixkit
from fixkit import Collator, FixkitError
from tests.hf import chats, families, tiny
from tests.hf.chats import chat, seen, trained

pytestmark = pytest.mark.filterwarnings("error:fixkit", "ignore:.*generate may not stop")

ROW = {"instruction": "Name it.", "input": "A lemon", "output": "Yellow."}
FUNCTION = {"name": "stock", "arguments": {"item": "rye"}}
TOOL = {"name": "stock", "description": "Counts loaves", "parameters": {}}


def collated(tokenizer, *samples):
    batch = Collator(tokenizer)(list(samples))
    return batch["input_ids"].tolist(), batch["labels"].tolist()


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        (ROW, chat("Name it.\n\nA lemon", "Yellow.")),
        *(({**ROW, "input": no}, chat("Name it.", "Yellow.")) for no in ("", None, float("nan"))),
        (
            {"instruction": "q", "context": "c", "response": "a", "category": "qa"},
            chat("q\n\nc", "a"),
        ),
        ({"instruction": "2+2", "output": 4}, chat("2+2", "4")),
        ({"instruction": "q", "output": "a", "history": [["p", "b"]]}, chat("p", "b", "q", "a")),
    ],
)
def test_an_alpaca_row_is_its_conversation(row, messages):
    tokenizer = chats.tokenizer("plain")
    assert collated(tokenizer, row) == collated(tokenizer, messages)
    assert set(Collator(tokenizer)([row])) == {"input_ids", "attention_mask", "labels"}


def test_without_a_template_it_gets_headings():
    tokenizer = chats.tokenizer(None)
    batch = Collator(tokenizer)([ROW])
    prompt = "### Instruction:\nName it.\n\n### Input:\nA lemon\n\n### Response:\n"
    assert (seen(tokenizer, batch), trained(tokenizer, batch)) == (
        f"{prompt}Yellow.</s>",
        ["Yellow.</s>"],
    )


def test_a_text_column_outranks_them_and_a_missing_answer_is_named():
    tokenizer = chats.tokenizer("plain")
    assert collated(tokenizer, {**ROW, "text": "ab"}) == collated(tokenizer, "ab")
    with pytest.raises(FixkitError, match=r"Sample 1: .*'output'"):
        collated(tokenizer, ROW, {**ROW, "output": None})


def test_the_trainer_keeps_alpacas_columns():
    def build(rows):
        more = {"train_dataset": datasets.Dataset.from_list(rows * 4)}
        collator = Collator(chats.tokenizer("plain"))
        model = tiny.llama(vocab_size=chats.VOCAB)
        return tiny.trainer(model, args={"max_steps": 2}, data_collator=collator, **more)

    with pytest.raises((ValueError, IndexError)):
        build([ROW]).train()
    runs = [build([ROW]), build([{"messages": chat("Name it.\n\nA lemon", "Yellow.")}])]
    for trainer in runs:
        fixkit.apply(trainer, {"report": False})
        trainer.train()
    tiny.assert_same_run(*map(tiny.outcome, runs))


def sharegpt(call, results=("3",)):
    turns = [("human", "Rye?"), ("function_call", call), *(("observation", r) for r in results)]
    return [{"from": role, "value": value} for role, value in (*turns, ("gpt", "Three."))]


def openai(count):
    calls = [{"type": "function", "function": FUNCTION}] * count
    called = {"role": "assistant", "content": "", "tool_calls": calls}
    results = [{"role": "tool", "content": "3"}] * count
    return [*chat("Rye?"), called, *results, {"role": "assistant", "content": "Three."}]


@pytest.mark.parametrize("family", ["llama 3", "qwen", "harmony"])
@pytest.mark.parametrize(
    ("call", "count"),
    [
        (json.dumps(FUNCTION), 1),
        (FUNCTION, 1),
        (json.dumps({**FUNCTION, "arguments": '{"item": "rye"}'}), 1),
        (json.dumps([FUNCTION] * 2), 2),
    ],
)
def test_a_function_call_turn_is_the_templates_tool_call(family, call, count):
    tokenizer = families.tokenizer(family)
    given = {"conversations": sharegpt(call, ["3"] * count)}
    assert collated(tokenizer, given) == collated(tokenizer, openai(count))


def test_a_result_has_the_id_of_its_call_and_the_tools_are_schemas():
    content = chats.CALLS + "{{ m.tool_call_id }}{{ m.tool_calls[0].id if m.tool_calls }}"
    tokenizer = chats.tokenizer(
        chats.turns(content, "{{ tools[0].function.description if tools }}")
    )
    sample = {"conversations": sharegpt(json.dumps(FUNCTION)), "tools": json.dumps([TOOL])}
    text = seen(tokenizer, Collator(tokenizer)([sample]))
    assert text.startswith("Counts loaves")
    assert text.count("call00100") == 2


@pytest.mark.parametrize(("template", "call"), [("plain", json.dumps(FUNCTION)), ("tools", "go()")])
def test_a_call_that_cannot_be_written_stays_text_with_a_warning(template, call):
    tokenizer = chats.tokenizer(template)
    with pytest.warns(UserWarning, match="function_call"):
        batch = Collator(tokenizer)([sharegpt(call)])
    assert trained(tokenizer, batch) == [f"{call}<|end|>", "Three.<|end|>"]


def test_a_template_that_drops_the_tools_is_named():
    sample = {"messages": chat("q", "a"), "tools": [{"type": "function", "function": TOOL}]}
    with pytest.warns(UserWarning, match="'tools'"):
        assert collated(chats.tokenizer("plain"), sample) == collated(
            chats.tokenizer("plain"), chat("q", "a")
        )
    collated(chats.tokenizer("tools"), sample)
    collated(chats.tokenizer("plain"), {**sample, "system": "You may call stock."})
