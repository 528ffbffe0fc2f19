import itertools
import json
import re

import pytest
import transformers
from typer.testing import CliRunner

from fixkit.commands.cli import app
from fixkit.commands.doctor import shared_memory
from tests.hf import tiny

TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role == 'user' %}[INST] {{ turn.content }} \x1b[2J [/INST] "
    "{% else %}{{ turn.content }} </s> {% endif %}{% endfor %}"
)


@pytest.fixture(autouse=True)
def _no_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)


def doctor(model):
    runner = CliRunner(env={"COLUMNS": "80"})
    result = runner.invoke(app, ["doctor", model], catch_exceptions=False)
    assert result.exit_code == 0, result.output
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


@pytest.mark.slow
def test_a_real_chat_model_fits_80_columns_and_trains_on_the_answers():
    text = doctor("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "".join(trained_tokens(text)) == "It is 4.<|im_end|>That makes 8.<|im_end|>"
    assert max(map(len, text.split("\nModel ")[1].splitlines())) <= 80
