"""A sample gives the same logits and loss in a padded batch as alone."""

import copy
import pickle
import warnings
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as tf

from fixkit import Collator

SMALL = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "bos_token_id": 0,
}
BART = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
T5 = {"vocab_size": 64, "d_model": 16, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
MODELS = {
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**SMALL)),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL)),
    "opt": lambda: tf.OPTForCausalLM(tf.OPTConfig(**SMALL, ffn_dim=32)),
    "bloom": lambda: tf.BloomForCausalLM(tf.BloomConfig(**SMALL)),
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**SMALL)),
    "rwkv": lambda: tf.RwkvForCausalLM(tf.RwkvConfig(**SMALL, rescale_every=1)),
    "bart-decoder": lambda: tf.BartForCausalLM(tf.BartConfig(**BART)),
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(**SMALL)),
    "bert-classes": lambda: tf.BertForSequenceClassification(tf.BertConfig(**SMALL)),
    "roberta": lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(**SMALL)),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5)),
    "bart": lambda: tf.BartForConditionalGeneration(tf.BartConfig(**BART)),
    "lora": lambda: peft.get_peft_model(
        MODELS["gpt2"](), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    ),
}
RIGHT_ONLY = {"rwkv", "bart-decoder", "bert-classes", "bart"}
TEXTS = [[5, 6, 7, 8, 9, 10, 2], [11, 12, 2], [13, 14, 15, 16, 2]]


def build(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


def padding_on(side):
    return SimpleNamespace(pad_token_id=1, eos_token_id=2, padding_side=side)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_padded_sample_gives_what_it_gives_alone(name, side):
    model = build(name)
    decoded, classes = model.config.is_encoder_decoder, name == "bert-classes"
    samples = [{"input_ids": ids, "labels": len(ids) // 4 if classes else ids} for ids in TEXTS]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batch = pickle.loads(pickle.dumps(Collator(padding_on(side), model=model)))(samples)
    moved = side == "left" and name in RIGHT_ONLY
    assert sum("fixkit" in str(warning.message) for warning in caught) == moved
    assert batch["attention_mask"][1, 0] == (side == "right" or moved)

    output = model(**batch)
    losses, counts = [], []
    for number, sample in enumerate(samples):
        alone = model(**{key: torch.tensor([value]) for key, value in sample.items()})
        logits = output.logits[number]
        if not classes:
            real = batch["labels"] != -100 if decoded else batch["attention_mask"] == 1
            logits = logits[real[number]]
        torch.testing.assert_close(logits, alone.logits[0])
        shifted = model.can_generate() and not decoded and name != "bart-decoder"
        losses.append(alone.loss)
        counts.append(1 if classes else len(sample["labels"]) - shifted)
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    torch.testing.assert_close(output.loss, expected)


@pytest.mark.parametrize("name", ["gpt2", "rwkv"])
def test_plain_left_padding_changes_the_logits(name):
    model = build(name)
    padded = model(torch.tensor([[1, 1, 5, 6]]), attention_mask=torch.tensor([[0, 0, 1, 1]]))
    assert not torch.allclose(padded.logits[:, 2:], model(torch.tensor([[5, 6]])).logits, atol=1e-3)


def test_an_encoder_that_lets_padding_in_is_named():
    model = tf.FNetForMaskedLM(tf.FNetConfig(**SMALL))
    with pytest.warns(UserWarning, match="'input_ids'"):
        batch = Collator(model=model)(TEXTS)
    assert set(batch) == {"input_ids"}


def test_a_model_that_cannot_run_is_padded_on_the_right():
    with torch.device("meta"):
        model = build("gpt2")
    with pytest.warns(UserWarning, match="padded on the right instead"):
        assert Collator(padding_on("left"), model=model)(TEXTS)["attention_mask"][:, 0].all()


def test_testing_a_model_leaves_its_layers_and_weights():
    sparse = tf.BigBirdForMaskedLM(tf.BigBirdConfig(**SMALL))
    layers = list(sparse.modules())
    Collator(model=sparse)
    assert list(sparse.modules()) == layers
    assert sparse.bert.attention_type == "block_sparse"

    recurrent = build("rwkv")
    weights = copy.deepcopy(recurrent.state_dict())
    Collator(padding_on("left"), model=recurrent)
    torch.testing.assert_close(recurrent.state_dict(), weights, rtol=0, atol=0)
    assert not recurrent.training


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_left_padded_batch_generates_what_its_samples_do(name):
    model = build(name)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    batch = Collator(padding_on("left"), model=model)(TEXTS)
    if name == "gpt2":
        del batch["position_ids"]  # Release 4 of transformers does not advance them.
    together = model.generate(**batch, **settings).logits[-1]
    alone = model.generate(torch.tensor([TEXTS[1]]), **settings).logits[-1]
    torch.testing.assert_close(together[1], alone[0])


@pytest.mark.slow
@torch.no_grad()
def test_a_real_tokenizer_without_pad():
    tokenizer = tf.AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    model = tf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    samples = [tokenizer(text) for text in ("Hello", "A longer text than that one")]
    with pytest.raises(ValueError, match="does not have a padding token"):
        tf.DataCollatorWithPadding(tokenizer)(samples)
    batch = Collator(tokenizer, model=model)(samples)
    assert tokenizer.pad_token is None
    alone = model(torch.tensor([samples[0]["input_ids"]])).logits[0]
    torch.testing.assert_close(model(**batch).logits[0, -1:].softmax(-1), alone.softmax(-1))
