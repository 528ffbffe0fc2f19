"""Each example fails as its docstring says, and learns under fixkit run."""

import math
import re
import sys

import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from examples.common import paragraphs
from tests.hf import tiny
from tests.processes import FIXKIT, ROOT, run

pytestmark = pytest.mark.slow

VOCAB = 500
ENV = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def save_model(folder, vocab, steps):
    """Save a tiny model that has been trained a little, and a tokenizer with only an EOS."""
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(paragraphs(), VOCAB, special_tokens=["</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer,
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )
    model = tiny.llama(
        vocab_size=vocab, eos_token_id=0, pad_token_id=None, tie_word_embeddings=True
    )
    sequences = torch.tensor(tokenizer(" ".join(paragraphs()))["input_ids"]).unfold(0, 32, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for batch in sequences.split(4)[:steps]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ["--model", folder, "--learning-rate", "1e-2"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), VOCAB, steps=15)


def both(name, *options, before=(), env=None):
    """Return the finished unpatched run and the one under fixkit run, which has learned."""
    command = [sys.executable, *before, ROOT / "examples" / name, *options]
    assert "fixkit" not in (ROOT / "examples" / name).read_text()
    unpatched = run(*command, env={**ENV, **(env or {})}, check=False)
    fixed = run(*FIXKIT, "run", *command, env={**ENV, **(env or {})})
    first, last = losses(fixed)
    assert last < first - 0.05
    return unpatched, fixed


def losses(result):
    return tuple(map(float, re.search(r"Loss: (\S+) -> (\S+)", result.stdout).groups()))


def fixed_by(result):
    return set(re.findall(r"^(\w+) +fixed ", result.stderr, re.MULTILINE))


def test_fp16_scaler(small):
    """A CPU has no gradient scaler, so both runs get one through a shim."""
    unpatched, fixed = both("fp16_scaler.py", *small, before=["-m", "tests.hf.with_cpu_scaler"])
    assert "Attempting to unscale FP16 gradients" in unpatched.stderr
    assert "precision" in fixed_by(fixed)


def test_meta_init(small):
    """New memory can hold anything; a shim in glibc's allocator makes it zeros, as was reported."""
    zeros = {"GLIBC_TUNABLES": "glibc.malloc.perturb=255:glibc.malloc.tcache_count=0"}
    unpatched, fixed = both("meta_init.py", *small, env=zeros)
    assert "All keys matched successfully" in unpatched.stdout
    assert losses(unpatched) == pytest.approx([math.log(VOCAB)] * 2, abs=1e-3)
    assert losses(fixed)[0] < math.log(VOCAB) - 0.3
    assert "init" in fixed_by(fixed)


def test_ragged_entries(small):
    unpatched, fixed = both("ragged_entries.py", *small)
    assert "each element in list of batch should be of equal size" in unpatched.stderr
    assert "collate" in fixed_by(fixed)


def test_added_tokens(small):
    unpatched, fixed = both("added_tokens.py", *small)
    assert "does not have a padding token" in unpatched.stderr
    assert {"tokenizer", "collate"} <= fixed_by(fixed)


def test_distill_under_a_memory_cap(tmp_path):
    """Each [tokens, vocabulary] tensor is 250 MiB, so those inside kl_div pass the cap."""
    options = save_model(tmp_path / "model", 32_000, steps=0)
    unpatched, fixed = both("distill.py", *options, "--memory-cap", "1850", "--steps", "4")
    assert "can't allocate memory" in unpatched.stderr
    assert "kl_div" in unpatched.stderr
    assert fixed_by(fixed) == {"loss"}
    assert " warning " not in fixed.stderr
    run(*fixed.args, "--memory-cap", "240", "--steps", "1", env=ENV)


def test_finetune_on_a_pretrained_model():
    unpatched, fixed = both("finetune.py", "--steps", "4")
    assert unpatched.returncode == 1
    assert {"precision", "loss", "collate"} <= fixed_by(fixed)
    assert re.search(r"^loss +fixed .*cross_entropy", fixed.stderr, re.MULTILINE)
