"""With each family's template, the model is trained on what it must write after its prompt."""

import json
import random

import datasets
import pytest

from fixkit import Collator, normalize_tokenizer
from tests.hf import chats, families, tiny
from tests.hf.chats import chat, seen, trained

pytestmark = pytest.mark.filterwarnings("ignore:fixkit")

SYSTEM = {"role": "system", "content": " ab yes "}
WORDS = ["ab", "yes", "1", " ", "\n", "x\n\nx", "é😀", "日本", "\xa0", "assistant", "[/INST]"]
ANSWERS = {
    "llama 2": lambda text, last: f" {text.strip()} </s>",
    "mistral": lambda text, last: f" {text.strip()}</s>",
    "llama 3": lambda text, last: f"{text.strip()}<|eot|>",
    "gemma": lambda text, last: f"{text.strip()}<end>",
    "qwen": lambda text, last: "<think>\n\n</think>\n\n" * last + f"{text}<|im_end|>",
    "harmony": lambda text, last: (
        f"<|channel|>final<|message|>{text}{'</s>' if last else '<|end|>'}"
    ),
    "command": lambda text, last: f"<|reply|>{text}<|/reply|></s>",
}
FUNCTION = {"name": "add", "arguments": {"é": 1}}
WRITTEN = json.dumps(FUNCTION, ensure_ascii=False)


def answers(family, sample):
    tokenizer = families.tokenizer(family)
    return trained(tokenizer, Collator(tokenizer)([sample]))


def with_call(content=None, results=1, **call):
    call = call or {"tool_calls": [{"type": "function", "function": FUNCTION}]}
    return [
        *chat("add?"),
        {"role": "assistant", "content": content, **call},
        *[{"role": "tool", "content": '"add"\n'}] * results,
        *chat("", "one")[1:],
    ]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_answer_is_trained_from_the_end_of_its_prompt(family):
    tokenizer = families.tokenizer(family)
    collator = Collator(tokenizer)
    for seed in range(60):
        rng = random.Random(seed)
        texts = ["".join(rng.choices(WORDS, k=rng.randint(0, 3))) for _ in range(rng.randint(2, 6))]
        messages = [SYSTEM] * (seed % 2) + chat(*texts)
        batch = collator([messages])
        assert seen(tokenizer, batch) == tokenizer.apply_chat_template(messages, tokenize=False)
        expected = [ANSWERS[family](texts[n], n == len(texts) - 1) for n in range(1, len(texts), 2)]
        assert trained(tokenizer, batch) == expected, (seed, texts)


def stop_tokens(tokenizer):
    """Return the tokens at which a model stops once the tokenizer fix has seen it."""
    model = tiny.llama(vocab_size=len(tokenizer), eos_token_id=[tokenizer.eos_token_id])
    normalize_tokenizer(tokenizer, model)
    return tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_generation_stops_at_the_last_trained_token_and_no_earlier(family):
    tokenizer = families.tokenizer(family)
    labels = Collator(tokenizer)([chat("q", "a")])["labels"]
    *earlier, last = tokenizer.convert_ids_to_tokens(labels[labels != -100].tolist())
    stops = stop_tokens(tokenizer)
    assert last in stops
    assert not set(earlier) & set(stops)


def test_generation_stops_with_a_template_that_takes_only_one_exchange():
    template = "{{ raise_exception('one exchange') if messages | length > 2 }}" + chats.turns()
    assert stop_tokens(chats.tokenizer(template)) == ["</s>", "<|end|>"]


@pytest.mark.parametrize("results", [1, 2])
@pytest.mark.parametrize(
    ("family", "content", "call"),
    [
        ("mistral", None, f"[CALLS] [{WRITTEN}]</s>"),
        ("llama 3", None, f"<|python|>{WRITTEN}<|eom|>"),
        ("qwen", None, f"<call>{WRITTEN}<|im_end|>"),
        ("qwen", "wait", f"wait<call>{WRITTEN}<|im_end|>"),
        ("harmony", None, ' to=add<|message|>{"é": 1}<|call|>'),
        (
            "harmony",
            "I add",
            "<|channel|>analysis<|message|>I add<|end|>"
            '<|start|>assistant to=add<|message|>{"é": 1}<|call|>',
        ),
    ],
)
def test_a_tool_call_is_trained_whole(family, content, call, results):
    assert answers(family, with_call(content, results)) == [call, ANSWERS[family]("one", True)]


def test_reasoning_in_a_key_of_its_own_is_trained():
    messages = chat("q", "a")
    messages[1]["reasoning_content"] = "hm"
    assert answers("qwen", messages) == ["<think>\nhm\n</think>\n\na<|im_end|>"]


def test_other_ways_to_store_a_tool_call_train_the_same_text():
    """OpenAI's format has the arguments as JSON text, which this template would quote again."""
    quoted = {**FUNCTION, "arguments": json.dumps(FUNCTION["arguments"])}
    other = {"name": "sub", "arguments": {"b": 2}}
    table = datasets.Dataset.from_list(
        [{"messages": with_call(tool_calls=[{"function": f}])} for f in (FUNCTION, other)]
    )
    for sample in [
        with_call(tool_calls=[{"type": "function", "function": quoted}]),
        with_call(tool_calls=json.dumps([{"function": FUNCTION}])),
        with_call(function_call=quoted),
        table[0],  # Its call has the other call's arguments too, as None.
    ]:
        found = answers("qwen", sample)[0].removeprefix("<call>").removesuffix("<|im_end|>")
        assert json.loads(found) == FUNCTION


def test_arguments_stay_text_for_a_template_that_writes_them_as_they_are():
    written = "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}"
    tokenizer = chats.tokenizer(chats.turns("{{ m.content }}" + written + "{% endfor %}"))
    sample = with_call(function_call={"name": "add", "arguments": '{"a":null}'})
    assert trained(tokenizer, Collator(tokenizer)([sample]))[0] == 'add{"a":null}<|end|>'


def test_a_null_in_json_text_is_an_argument():
    call = {"function": {"name": "add", "arguments": {"a": None}}}
    for sample in [
        with_call(tool_calls=json.dumps([call])),
        json.dumps(with_call(tool_calls=[call])),
    ]:
        assert '{"a": null}' in answers("qwen", {"messages": sample})[0]


@pytest.mark.parametrize(
    ("family", "messages", "role"),
    [
        ("mistral", [SYSTEM, *chat("q", "a")], "system"),
        ("llama 2", with_call("wait", name="x"), "tool"),
    ],
)
def test_a_message_that_the_template_drops_is_named(family, messages, role):
    with pytest.warns(UserWarning, match=f"leaves out a '{role}' message"):
        answers(family, messages)


@pytest.mark.filterwarnings("error:fixkit. The chat template leaves")
@pytest.mark.parametrize("family", sorted(families.FAMILIES.keys() - {"mistral"}))
def test_a_system_message_inside_another_turn_is_not_missed(family):
    answers(family, [SYSTEM, *chat("q", "a")])


def test_a_template_that_drops_all_reasoning_is_named():
    tokenizer = chats.tokenizer(chats.turns("{{ m.content.split('</think>')[-1] }}"))
    with pytest.warns(UserWarning, match="leaves out the reasoning of the last answer"):
        Collator(tokenizer)([chat("q", "<think>hm</think>a")])


def test_a_result_that_is_written_inside_the_turn_is_not_trained():
    call = "{{ '<call>' + m.tool_calls[0].function | tojson + '<|more|>' }}"
    result = "{{ '' if loop.last else 'gave ' + messages[loop.index].content }}"
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}<|open|>{{ m.role + '\n' }}"
        "{% if m.tool_calls %}" + call + result + "{% endif %}"
        "{{ m.content + '<|end|>' if m.content }}{% endif %}{% endfor %}" + chats.PROMPT
    )
    tokenizer = chats.tokenizer(template)
    found = trained(tokenizer, Collator(tokenizer)([with_call("so")]))
    assert found == [f"<call>{WRITTEN}<|more|>", "so<|end|>", "one<|end|>"]


def test_with_no_closing_token_the_opening_that_stops_the_model_is_trained():
    opening = "{{ {'user': '<|user|>', 'assistant': '<|bot|>', 'tool': '<|more|>'}[m.role] }}"
    prompt = "{{ '<|bot|>' if add_generation_prompt }}"
    tokenizer = chats.tokenizer(
        "{% for m in messages %}" + opening + chats.CALLS + "{% endfor %}" + prompt
    )
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|user|>", "<|more|>"])
    collator = Collator(tokenizer, model=tiny.llama(eos_token_id=stops))
    found = trained(tokenizer, collator([chat("q", "a") + with_call()]))
    assert found == ["a<|user|>", f"<call>{WRITTEN}<|more|>", "one</s>"]
