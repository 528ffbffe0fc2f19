import re
import runpy
import sys

import transformers
from tokenizers import ByteLevelBPETokenizer

from examples.common import paragraphs
from fixkit.testing import samples
from tests.processes import ROOT


def test_the_example_learns(monkeypatch, capsys):
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(paragraphs(), 400, special_tokens=["</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="</s>"
    )
    tokenizer.save_pretrained("model")
    samples.llama(vocab_size=400, eos_token_id=0, pad_token_id=None).save_pretrained("model")
    options = ["--model", "model", "--learning-rate", "1e-2", "--steps", "6"]
    monkeypatch.setattr(sys, "argv", ["example", *options])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / "composer_finetune.py"), run_name="__main__")

    printed = capsys.readouterr()
    before, after = map(float, re.search(r"Loss: (\S+) -> (\S+)", printed.out).groups())
    assert after < before - 0.05
    assert {"precision", "collate"} <= set(re.findall(r"^(\w+) +fixed ", printed.err, re.MULTILINE))
