"""``fixkit compare`` guards the files that Hugging Face's libraries write in native code."""

import sys
from pathlib import Path

import pytest

from tests.processes import FIXKIT, run

SAVES = """
import os, numpy, pandas, pyarrow, safetensors.numpy, tokenizers
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
for name in ("old", "new"):
    tokenizer.save(f"{name}.json")
    safetensors.numpy.save_file({"weight": numpy.ones(1)}, filename=f"{name}.safetensors")
    numpy.save(name, numpy.ones(1))
    pandas.DataFrame({"a": [1]}).to_parquet(f"{name}.parquet")
    with pyarrow.OSFile(f"{name}.arrow", "wb") as file:
        assert isinstance(file, pyarrow.OSFile) and file.write(b"new")
assert len(pandas.read_parquet("new.parquet")) == 1
tokenizer.model.save(".")
os.mkdir("new")
tokenizer.model.save("new")
print("saved")
"""


@pytest.mark.slow
def test_tokenizers_and_weights_are_neither_overwritten_nor_left_behind():
    names = (f"old.{kind}" for kind in ("json", "safetensors", "npy", "parquet", "arrow"))
    before = dict.fromkeys((*names, "vocab.json"), b"the user's")
    for name, data in before.items():
        Path(name).write_bytes(data)
    result = run(*FIXKIT, "compare", sys.executable, "-c", SAVES, check=False)
    assert result.stdout.count("  saved\n") == 2, result.stdout
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == before
