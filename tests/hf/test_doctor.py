import itertools
import json
import re

import pytest
import transformers
from typer.testing import CliRunner

from fixkit.commands.cli import app
from fixkit.commands.doctor import shared_memory
from tests.hf import chats, tiny

TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role == 'user' %}[INST] {{ turn.content }} \x1b[2J [/INST] "
    "{% else %}{{ turn.content }} </s> {% endif %}{% endfor %}"
)


@pytest.fixture(autouse=True)
def _no_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)


def doctor(*arguments, code=0):
    runner = CliRunner(env={"COLUMNS": "80"})
    result = runner.invoke(app, ["doctor", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def trained_tokens(text):
    return [
        tokens[mark.start() : mark.end()]
        for tokens, marks in itertools.pairwise(text.splitlines())
        if tokens.startswith("  |")
        for mark in re.finditer(r"\^+", marks)
    ]


def test_each_fix_is_reported_and_the_trained_tokens_are_marked(tmp_path):
    tiny.llama().config.save_pretrained("model")
    tokenizer = tiny.tokenizer()
    words = "What is 2 + 2? It 4. And doubled? That makes 8. question fixkit answer"
    tokenizer.add_tokens([*words.split(), "[INST]", "[/INST]", "\x1b[2J"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("model")
    (tmp_path / "fixkit.yaml").write_text("{report: {path: report.json}, health: false}")
    text = doctor("./model")
    flat = " ".join(text.split())
    for line in (
        "init not_needed",
        "loss fixed",
        "health not_needed Turned off",
        "They would grow",
    ):
        assert line in flat
    assert "|\\x1b[2J|[/INST]|" in text
    assert "\x1b" not in text
    assert trained_tokens(text) == ["It", "is", "4.", "</s>", "That", "makes", "8.", "</s>"]
    assert not (tmp_path / "report.json").exists()


def test_a_config_without_a_tokenizer_shows_the_other_fixes(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flat = " ".join(doctor(str(tmp_path)).split())
    assert "tokenizer warning" in flat
    assert "has no tokenizer files" in flat
    assert "loss fixed Losses on large logits of lm_head" in flat
    assert ("precision fixed" in flat) == ("loaded in float16" in flat)
    assert "trained token" not in flat


def test_an_encoder_decoder_has_its_labels_on_a_line_of_their_own():
    transformers.T5Config(d_model=8, num_layers=1, decoder_start_token_id=0).save_pretrained(
        "model"
    )
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["What", "is", "2", "+", "2?", "It", "4."])
    tokenizer.save_pretrained("model")
    text = doctor("./model")
    assert "\n  |What|is|2|+|2?|\n  |It|is|4.|" in text
    assert trained_tokens(text)[:3] == ["It", "is", "4."]


def with_data(tmp_path, rows, code=0):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 64, "vocab_size": chats.VOCAB}
    transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=1).save_pretrained("model")
    chats.tokenizer().save_pretrained("model")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return doctor("./model", "--data", "rows.jsonl", code=code).split("\nData ")[1]


def test_a_sample_of_the_data_is_shown_with_its_trained_tokens(tmp_path):
    text = with_data(tmp_path, [{"instruction": "q", "output": "yes"}, {"text": "ab"}])
    assert "No problem was found" in text
    assert "".join(trained_tokens(text)) == "yes<|end|>"


@pytest.mark.parametrize(
    ("row", "words", "code"),
    [
        ({"text": "x" * 400}, "Line 1 and 7 more: It has 401 tokens", 0),
        ({"input_ids": [9] * 70, "labels": [9] * 70}, "only 64 positions", 1),
        ({"input_ids": [9, 999], "labels": [9, 9]}, "the id 999", 1),
        ({"input_ids": [9, 1, 0, 0, 0, 0], "labels": [9, 1, 0, 0, 0, 0]}, "are padding", 0),
        ({"messages": chats.chat("q", "a"), "tools": [{"name": "add"}]}, "'tools'", 0),
    ],
)
def test_the_label_checks_run_on_the_data(tmp_path, row, words, code):
    assert words in " ".join(with_data(tmp_path, [row] * 8, code).split())


def test_ids_without_an_eos_are_named(tmp_path):
    rows = [{"input_ids": list(range(9, 14 + n))} for n in range(8)]
    assert "No sample ends in EOS" in with_data(tmp_path, rows)


@pytest.mark.slow
def test_a_real_chat_model_fits_80_columns_and_trains_on_the_answers():
    text = doctor("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "".join(trained_tokens(text)) == "It is 4.<|im_end|>That makes 8.<|im_end|>"
    assert max(map(len, text.split("\nModel ")[1].splitlines())) <= 80
