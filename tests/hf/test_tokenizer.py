"""The tokenizer fix on tokenizers and models that are built offline."""

import copy
import random

import peft
import pytest
import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import fixkit
from fixkit import normalize_tokenizer

WORDS = ["<unk>", "<s>", "</s>", "<end>", "question", "answer", "a", "b"]
ROLES = ("bos", "eos", "pad", "unk")
TURNS = "{% for m in messages %}{{ m['content'] }} <end> {% endfor %}"
SMALL = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}


def words(*, prepend_bos=False, extra=(), unk="<unk>", **roles):
    vocabulary = {word: number for number, word in enumerate([*WORDS, *extra])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<end>"])
    if prepend_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    roles = {"unk": unk, "eos": "</s>", **roles}
    named = {f"{role}_token": token for role, token in roles.items() if token}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def build(kind="llama", auto=AutoModelForCausalLM, **settings):
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    settings = {"vocab_size": 8, "num_attention_heads": 2, **SMALL, **ids, **settings}
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(kind, **settings)).eval()


def state(tokenizer, model):
    generation = getattr(model, "generation_config", None)
    return (
        tokenizer.special_tokens_map,
        tokenizer.get_vocab(),
        model.config.to_dict(),
        generation and generation.to_dict(),
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
    )


def normalize(tokenizer, model, **options):
    """Normalise, check what must always hold, and return the topics of the warnings."""
    before = tokenizer.encode("a b question")
    findings = normalize_tokenizer(tokenizer, model, **options)
    assert tokenizer.encode("a b question") == before
    once = state(tokenizer, model)
    assert "fixed" not in [f.status for f in normalize_tokenizer(tokenizer, model, **options)]
    assert state(tokenizer, model) == once
    return {finding.topic for finding in findings if finding.status == "warning"}


def reloaded(thing, folder):
    thing.save_pretrained(folder)
    return type(thing).from_pretrained(folder)


def test_a_healthy_pair_is_untouched():
    tokenizer = words(bos="<s>", pad="<pad>", extra=["<pad>"])
    model = build(vocab_size=16, pad_token_id=8, eos_token_id=[2, 3])
    tokenizer.chat_template = TURNS
    before = state(tokenizer, model)
    assert [finding.status for finding in normalize_tokenizer(tokenizer, model)] == ["not_needed"]
    assert state(tokenizer, model) == before


@pytest.mark.parametrize(
    ("extra", "own_pad", "expected"),
    [([], None, "<unk>"), (["<pad>"], None, "<pad>"), (["<pad>"], 3, "<end>"), ([], 6, "<unk>")],
)
def test_a_missing_pad_reuses_a_special_token_and_no_bos_is_invented(extra, own_pad, expected):
    tokenizer, model = words(extra=extra), build(vocab_size=9, pad_token_id=own_pad)
    with pytest.raises(ValueError, match="padding token"):
        tokenizer(["a", "a b"], padding=True)
    size = len(tokenizer)
    assert not normalize(tokenizer, model)
    assert (tokenizer.pad_token, tokenizer.bos_token, len(tokenizer)) == (expected, None, size)
    assert model.generation_config.pad_token_id == tokenizer.pad_token_id
    assert tokenizer(["a", "a b"], padding=True)["attention_mask"] == [[1, 0], [1, 1]]


def test_a_pad_that_is_not_in_the_vocabulary_survives_a_round_trip(tmp_path):
    tokenizer, model = words(), build()
    tokenizer.pad_token = "[PAD]"
    assert tokenizer.pad_token_id == tokenizer.unk_token_id
    assert reloaded(tokenizer, tmp_path / "unfixed").pad_token_id >= model.config.vocab_size

    normalize(tokenizer, model)
    assert tokenizer.convert_ids_to_tokens(tokenizer.pad_token_id) == tokenizer.pad_token
    again = reloaded(tokenizer, tmp_path / "fixed")
    assert (again.pad_token_id, len(again)) == (tokenizer.pad_token_id, 8)


def test_special_tokens_that_all_became_unk_are_restored():
    tokenizer, model = words(), build()
    tokenizer.bos_token = tokenizer.eos_token = ""
    assert tokenizer.bos_token_id == tokenizer.eos_token_id == tokenizer.unk_token_id
    assert not normalize(tokenizer, model)
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "</s>")


def test_a_missing_eos_comes_from_the_model_and_a_missing_unk_from_the_backend():
    tokenizer = words(eos=None, unk=None)
    normalize(tokenizer, build(eos_token_id=3))
    assert (tokenizer.eos_token, tokenizer.unk_token) == ("<end>", "<unk>")


def test_an_alias_that_the_model_does_not_share_is_reported():
    tokenizer, model = words(bos="</s>"), build()
    assert "aliased bos, model has 1" in normalize(tokenizer, model)
    assert (tokenizer.bos_token_id, model.config.bos_token_id) == (2, 1)


@pytest.mark.parametrize(
    ("own", "config", "generation"),
    [
        (2, 3, [2, 3]),
        ([2, 7], [2, 7, 3], [2, 7, 3]),
        (7, 3, 3),
        (None, 3, 3),
        ([3, 2], [3, 2], [3, 2]),
    ],
)
def test_the_tokenizers_eos_joins_the_ids_that_stop_generation(own, config, generation):
    model = build(eos_token_id=own)
    normalize(words(eos="<end>"), model)
    assert model.config.eos_token_id == config
    assert model.generation_config.eos_token_id == generation


def test_a_reused_pad_does_not_freeze_its_embedding_on_reload(tmp_path):
    tokenizer, model = words(), build()
    normalize(tokenizer, model)
    model.config.pad_token_id = tokenizer.pad_token_id  # As the Trainer of transformers 5 does.
    assert reloaded(model, tmp_path / "unfixed").get_input_embeddings().padding_idx == 0
    normalize(tokenizer, model)
    assert reloaded(model, tmp_path / "fixed").get_input_embeddings().padding_idx is None


def test_a_classifier_reads_the_last_real_token():
    tokenizer = words(pad="</s>")
    model = build(auto=transformers.AutoModelForSequenceClassification)
    batch = tokenizer(["a", "a b"], padding=True, return_token_type_ids=False, return_tensors="pt")
    with pytest.raises(ValueError, match="no padding token"):
        model(**batch)
    normalize(tokenizer, model)
    torch.testing.assert_close(model(**batch).logits[:1], model(torch.tensor([[6]])).logits)


def test_a_pad_id_that_offsets_positions_is_kept():
    model = build("roberta", transformers.AutoModelForSequenceClassification, pad_token_id=1)
    assert "different pad, model has 1" in normalize(words(pad="</s>"), model)
    assert model.config.pad_token_id == 1


def test_generation_stops_where_the_template_ends_a_turn():
    tokenizer, model = words(), build()
    tokenizer.chat_template = TURNS

    def answer():
        forced = {"sequence_bias": [[[3], 100.0]], "max_new_tokens": 3, "do_sample": False}
        return model.generate(torch.tensor([[4]]), **forced)[0].tolist()

    assert answer() == [4, 3, 3, 3]
    normalize(tokenizer, model)
    assert answer() == [4, 3]
    assert model.generation_config.eos_token_id == [2, 3]


@pytest.mark.parametrize("prepend_bos", [False, True])
def test_a_second_bos_is_reported(prepend_bos):
    tokenizer = words(bos="<s>", prepend_bos=prepend_bos)
    tokenizer.chat_template = "{{ bos_token }} " + TURNS
    assert ("double bos" in normalize(tokenizer, build())) == prepend_bos


def test_a_template_that_fails_is_reported():
    tokenizer = words()
    tokenizer.chat_template = "{{ raise_exception('needs tools') }}"
    assert "chat template" in normalize(tokenizer, build())


def test_a_pad_of_its_own_is_added_on_request(tmp_path):
    tokenizer, model = words(pad="</s>"), build()
    normalize(tokenizer, model, add_pad_token=True)
    assert tokenizer.pad_token_id == model.config.pad_token_id == 8
    assert reloaded(model, tmp_path).config.vocab_size == 9


def test_every_option_off_changes_nothing():
    tokenizer, model = words(), build(eos_token_id=7)
    tokenizer.add_tokens(["new"])
    tokenizer.chat_template = TURNS
    before = state(tokenizer, model)
    off = ("fill_special_tokens", "align_ids", "stop_at_end_of_turn", "grow_embeddings")
    config = {"tokenizer": dict.fromkeys(off, False), "loss": False}
    report = fixkit.apply(model, config, tokenizer=tokenizer)
    assert state(tokenizer, model) == before
    assert {f.status for f in report.findings if f.fix == "tokenizer"} == {"not_needed"}
    findings = normalize_tokenizer(tokenizer, model, **config["tokenizer"])
    assert state(tokenizer, model) == before
    warned = {finding.setting for finding in findings if finding.status == "warning"}
    assert warned == {f"tokenizer.{option}" for option in off}


def test_a_tokenizer_of_another_model_leaves_the_model_alone():
    model = build(vocab_size=6)
    assert "vocabulary larger than 6" in normalize(words(), model)
    assert model.get_input_embeddings().weight.shape == (6, 8)


def test_the_tokenizer_of_a_processor_is_found():
    tokenizer = words()

    class Processor:
        chat_template = TURNS

    processor, model = Processor(), build()
    processor.tokenizer = tokenizer
    normalize_tokenizer(processor, model)
    assert (tokenizer.pad_token, model.generation_config.eos_token_id) == ("<unk>", [2, 3])


SEQ2SEQ = {"auto": transformers.AutoModelForSeq2SeqLM, "pad_token_id": 0}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_start_token_id": 2}
GROWN = {
    "llama": {},
    "phi": {"partial_rotary_factor": 1.0},
    "gpt2": {"n_positions": 8},
    "bert": {"auto": transformers.AutoModelForMaskedLM, "max_position_embeddings": 8},
    "t5": {**SEQ2SEQ, "decoder_start_token_id": 0, "num_decoder_layers": 1, "d_ff": 8},
    "bart": {**SEQ2SEQ, **BART, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}
# transformers 4.53 cannot reload an untied BART, grown or not.
TIES = [(kind, True) for kind in GROWN] + [(kind, False) for kind in GROWN if kind != "bart"]


@pytest.mark.parametrize(("kind", "tied"), TIES)
def test_added_tokens_get_embeddings_and_the_checkpoint_reloads(kind, tied, tmp_path):
    """The hidden size equals the vocabulary's, so a shape alone does not tell what must grow."""
    tokenizer, model = words(), build(kind, tie_word_embeddings=tied, **GROWN[kind])
    tokenizer.add_tokens(["<x>", "<y>"])
    old, new = torch.tensor([[6, 7]]), torch.tensor([[8, 9]])
    with pytest.raises(IndexError):
        model(new, labels=new)
    logits, count = model(old, labels=old).logits, len(list(model.parameters()))
    rng = torch.get_rng_state()

    assert not normalize(tokenizer, model)
    assert torch.equal(torch.get_rng_state(), rng)
    assert len(list(model.parameters())) == count
    torch.testing.assert_close(model(old, labels=old).logits[..., :8], logits)
    again = reloaded(model, tmp_path)
    torch.testing.assert_close(again(new, labels=new).loss, model(new, labels=new).loss)


def test_spare_embeddings_are_used_and_never_dropped():
    tokenizer, model = words(), build(vocab_size=16)
    tokenizer.add_tokens(["<x>"])
    weights = copy.deepcopy(model.state_dict())
    normalize(tokenizer, model)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("lora", "frozen"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"], "init_lora_weights": False}, False),
    ],
)
def test_a_peft_model_grows_and_its_merge_reloads(lora, frozen, tmp_path):
    tokenizer = words()
    tokenizer.add_tokens(["<x>"])
    model = peft.get_peft_model(build(hidden_size=12), peft.LoraConfig(r=2, **lora))
    old, new = torch.tensor([[6, 7]]), torch.tensor([[8, 8]])
    logits = model(old).logits

    assert ("untrained rows" in normalize(tokenizer, model)) == frozen
    assert any("'<x>'" in f.seen for f in normalize_tokenizer(tokenizer, model)) == frozen
    torch.testing.assert_close(model(old).logits[..., :8], logits)
    loss = model(new, labels=new).loss
    loss.backward()
    again = reloaded(model.merge_and_unload(), tmp_path)
    torch.testing.assert_close(again(new, labels=new).loss, loss)


def test_a_refusal_changes_nothing():
    tokenizer, model = words(), build()
    model.lm_head = torch.nn.Linear(8, 9)
    tokenizer.add_special_tokens({"eos_token": "<x>"})
    before = state(tokenizer, model)
    with pytest.raises(fixkit.FixkitError, match=r"'<x>'.*differ in size"):
        fixkit.apply(model, {"tokenizer": {"grow_embeddings": True}}, tokenizer=tokenizer)
    assert state(tokenizer, model) == before


def test_any_mix_of_special_tokens_is_normalised_once_and_keeps_ordinary_text():
    for seed in range(60):
        rng = random.Random(seed)
        extra = rng.sample(["<pad>", "[PAD]", "<eos>", "pad"], rng.randint(0, 2))
        roles = {role: rng.choice([None, "<s>", "</s>", "<unk>", "<new>"]) for role in ROLES}
        tokenizer = words(prepend_bos=rng.random() < 0.5, extra=extra, **roles)
        if rng.random() < 0.3:
            setattr(tokenizer, f"{rng.choice(ROLES)}_token", "<missing>")
        tokenizer.chat_template = rng.choice([None, TURNS, "{{ bos_token }} " + TURNS])
        ids = {f"{role}_token_id": rng.choice([None, 0, 1, 2, 3]) for role in ROLES[:3]}
        model = build(vocab_size=8 + len(extra), **ids)
        text = " ".join(rng.choices(["a", "b", "answer", "pad", "unseen"], k=12))
        before = tokenizer.encode(text, add_special_tokens=False)
        normalize(tokenizer, model, add_pad_token=rng.random() < 0.3)
        assert tokenizer.encode(text, add_special_tokens=False) == before, seed
