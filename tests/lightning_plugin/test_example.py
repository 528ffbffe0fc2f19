import re
import runpy
import sys

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fixkit.testing import samples
from tests import processes


def test_the_example_trains(monkeypatch, capsys):
    letters = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained("tiny")
    ids = {"eos_token_id": 0, "pad_token_id": None}
    samples.llama(vocab_size=len(letters), **ids).save_pretrained("tiny")

    monkeypatch.syspath_prepend(examples := processes.ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["", "--model=tiny", "--steps=4", "--learning-rate=0.01"])
    runpy.run_path(str(examples / "lightning_finetune.py"), run_name="__main__")
    output = capsys.readouterr()
    before, after = re.search(r"Loss: (\S+) -> (\S+)", output.out).groups()
    assert float(after) < float(before)
    assert "fixkit report" in output.err
