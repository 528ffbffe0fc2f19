"""The tokenizer fix on pretrained tokenizers and models."""

import pytest
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixkit import normalize_tokenizer
from tests.hf.test_tokenizer import reloaded

TEXT = "Hello, world!  <b>Bold</b>\n\nünïcode"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_real_tokenizers_get_a_pad_and_keep_their_ids(name, tmp_path):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
    )
    ids, size, embedded = tokenizer.encode(TEXT), len(tokenizer), model.config.vocab_size
    assert "warning" not in [finding.status for finding in normalize_tokenizer(tokenizer, model)]
    for each in (tokenizer, reloaded(tokenizer, tmp_path)):
        assert (each.encode(TEXT), len(each)) == (ids, size)
        assert each.pad_token_id == model.generation_config.pad_token_id is not None
    assert model.config.vocab_size == embedded
    assert getattr(model.config, "pad_token_id", None) != tokenizer.eos_token_id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
    ],
)
def test_real_healthy_pairs_are_untouched(name, auto):
    tokenizer, model = AutoTokenizer.from_pretrained(name), auto.from_pretrained(name)
    model.get_input_embeddings().requires_grad_(False)
    before = tokenizer.special_tokens_map, model.config.to_dict()
    assert [finding.status for finding in normalize_tokenizer(tokenizer, model)] == ["not_needed"]
    assert (tokenizer.special_tokens_map, model.config.to_dict()) == before


@pytest.mark.slow
def test_a_base_model_with_a_chat_template_and_frozen_embeddings_is_reported():
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
    )
    tokenizer.chat_template = AutoTokenizer.from_pretrained(f"{name}-Instruct").chat_template
    model.get_input_embeddings().requires_grad_(False)
    (warning,) = [f for f in normalize_tokenizer(tokenizer, model) if f.status == "warning"]
    assert warning.topic == "untrained rows"
    assert "'<|im_start|>', '<|im_end|>'" in warning.seen
    assert model.generation_config.eos_token_id == [0, 2]
