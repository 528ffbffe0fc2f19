"""A model's folder may bring code. Nothing in fixkit runs it, or offers to."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import fixkit
from fixkit import FixkitError
from fixkit.commands.cli import app
from tests.hf import tiny

CLASSES = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}


def save_with_code(folder, **changes):
    """Return the file that the folder's code makes if it is imported."""
    tiny.llama().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    sign = Path("ran").absolute()
    Path(folder, "own.py").write_text(f"open({str(sign)!r}, 'w').close()")
    tokenizer = {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}
    for name, more in [
        ("config", {"auto_map": CLASSES, **changes}),
        ("tokenizer_config", tokenizer),
    ]:
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps({**json.loads(path.read_text()), **more}))
    return sign


@pytest.mark.parametrize("command", ["doctor", "plan"])
def test_a_model_that_needs_its_own_code_is_refused(command):
    sign = save_with_code("model", model_type="unheard_of")
    result = CliRunner().invoke(app, [command, "./model"], input="y\n")
    said = str(result.exception) if isinstance(result.exception, FixkitError) else result.output
    assert "which fixkit never runs" in " ".join(said.split())
    assert not sign.exists()


def test_a_known_model_is_read_without_the_code_beside_it():
    sign = save_with_code("model")
    assert "large logits of lm_head" in " ".join(
        CliRunner().invoke(app, ["doctor", "./model"], input="y\n").output.split()
    )
    model = tiny.llama(seed=1)
    fixkit.load_weights(model, "model")
    torch.testing.assert_close(model.state_dict(), tiny.llama().state_dict())
    assert not sign.exists()
