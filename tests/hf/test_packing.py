"""Packed samples give the loss and the gradients that they give apart."""

import copy
import pickle
import random
import warnings
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as tf

import fixkit
from fixkit import Collator, FixkitError
from tests.core.collate.helpers import findings, messages
from tests.hf import chats, tiny

SMALL = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "bos_token_id": 0,
    "initializer_range": 0.2,
}
CAUSAL, MASKED = tf.AutoModelForCausalLM, tf.AutoModelForMaskedLM
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("llama", CAUSAL, {}),
    "gpt2": ("gpt2", CAUSAL, {"n_positions": 12}),
    "neox": ("gpt_neox", CAUSAL, {}),
    "sliding": ("mistral", CAUSAL, {"sliding_window": 3}),
    "partly sliding": (
        "qwen2",
        CAUSAL,
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "experts": ("mixtral", CAUSAL, EXPERTS),
    "roberta decoder": ("roberta", CAUSAL, {"is_decoder": True}),
    "roberta": ("roberta", MASKED, {}),
}
LEAKY = {
    "mamba": ("mamba", CAUSAL, {}),
    "rwkv": ("rwkv", CAUSAL, {"rescale_every": 1}),
    "hybrid": (
        "jamba",
        CAUSAL,
        {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
}
LENGTHS = (11, 3, 1, 5, 2, 4, 7)
PACKED = {("collate.pack", "packing")}


def build(name, attention="eager", **changes):
    kind, auto, settings = {**MODELS, **LEAKY}[name]
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **{**SMALL, **settings, **changes})
    return auto.from_config(config, attn_implementation=attention).eval()


def make_samples(lengths=LENGTHS, seed=0):
    rng = random.Random(seed)
    texts = [rng.choices(range(3, 64), k=length) for length in lengths]
    return [{"input_ids": ids, "labels": ids} for ids in texts]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters()}


def apart(model, samples):
    """Return the loss and gradients of samples that are run one by one."""
    counts = [len(sample["labels"]) - model.can_generate() for sample in samples]
    total = sum(
        model(**{key: torch.tensor([value]) for key, value in sample.items()}).loss * count
        for sample, count in zip(samples, counts, strict=True)
        if count
    )
    return gradients(model, total / sum(counts))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def start_packing(model, **config):
    """Start packing as a trainer does. Return the steps, the report and the embedded shapes."""
    session = fixkit.Session(
        {"collate": {"pack": True}, "health": False, "report": False, **config}
    )
    steps = session.watch_steps(session.describe(model, training=True))
    shapes = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, output: shapes.append(args[0].shape)
    )
    return steps, session.report, shapes


@pytest.mark.parametrize("mask", [True, False], ids=["a mask of ones", "the default cache"])
def test_joined_samples_see_each_other(mask):
    model = build("llama")
    more = {"attention_mask": torch.ones(1, 4), "use_cache": False} if mask else {}
    joined = model(torch.tensor([[5, 6, 7, 8]]), position_ids=torch.tensor([[0, 1, 0, 1]]), **more)
    alone = model(torch.tensor([[7, 8]]))
    assert not torch.allclose(joined.logits[:, 2:], alone.logits, atol=1e-2)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODELS)
def test_packed_samples_give_the_gradients_of_samples_apart(name, attention):
    model = build(name, attention)
    expected = apart(model, make_samples())
    batch = pickle.loads(pickle.dumps(Collator(model=model, pack=True)))(make_samples())
    batch = {key: value.to("cpu") for key, value in batch.items()}
    assert batch["input_ids"].numel() <= 36
    assert_close(gradients(model, model(**batch).loss), expected)

    _, report, shapes = start_packing(model)
    padded = Collator(model=model)(make_samples())
    assert_close(gradients(model, model(**padded).loss), expected)
    assert shapes[-1] == batch["input_ids"].shape
    assert findings(report, "fixed") == PACKED
    assert "7 x 11" in messages(report, "fixed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LEAKY)
def test_a_model_that_leaks_is_refused(name, dtype):
    model = build(name, initializer_range=0.1).to(dtype).train()
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(FixkitError, match=r"leaks? into the next"):
        Collator(model=model, pack=True)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(FixkitError, match=r"leaks? into the next"):
        start_packing(model) and model(**Collator()(make_samples()))
    with pytest.raises(FixkitError, match=r"leaks? into the next"):
        Collator(model=model.to("meta"), pack=True)


def test_half_precision_hides_no_fault():
    """With small weights, both faults are smaller than what rounding can do in bf16."""
    hybrid = build("hybrid", initializer_range=0.02).bfloat16()
    with pytest.raises(FixkitError, match="leaks into the next"):
        Collator(model=hybrid, pack=True)
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2}
    model = tf.BartForCausalLM(tf.BartConfig(vocab_size=64, decoder_ffn_dim=16, **sizes))
    model.model.decoder.embed_positions.weight.data *= 0.02
    with pytest.raises(FixkitError, match=r"ignores position_ids|takes no mask or positions"):
        Collator(model=model.bfloat16(), pack=True)
    for name in ("experts", "gpt2", "roberta"):
        Collator(model=build(name).bfloat16(), pack=True)


def test_attention_that_pools_long_runs_is_refused():
    model = build("llama")
    vars(model.config)["layer_types"] = ["heavily_compressed_attention"] * 2
    for device in ("cpu", "meta"):
        with pytest.raises(FixkitError, match="compressed attention"):
            Collator(model=model.to(device), pack=True)


def test_models_with_outputs_for_a_whole_sample_are_refused():
    classifier = tf.BertForSequenceClassification(tf.BertConfig(**SMALL))
    for model in (classifier, tiny.t5()):
        with pytest.raises(FixkitError, match="Cannot pack"):
            Collator(model=model, pack=True)
    with pytest.raises(FixkitError, match="pooled"):
        start_packing(classifier) and classifier(**Collator()([[5], [6, 7]]))


@pytest.mark.parametrize("name", ["llama", "gpt2", "roberta"])
def test_a_model_that_is_missing_or_on_meta_gets_a_warning(name):
    model = build(name, "sdpa", n_positions=32)
    for given in [copy.deepcopy(model).to("meta"), *[None] * (name != "roberta")]:
        with pytest.warns(UserWarning, match="nothing has tested"):
            collator = Collator(model=given, pack=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batch = collator(make_samples())
        assert_close(gradients(model, model(**batch).loss), apart(model, make_samples()))


def test_the_probe_leaves_no_trace():
    model = tiny.llama(attention_dropout=0.5)
    model.model.layers[0].eval()
    report = fixkit.apply(model, {"loss": {"chunk_tokens": 2}, "report": False})
    before = report.findings, [m.training for m in model.modules()], torch.get_rng_state().tolist()
    Collator(model=model, pack=True)
    after = report.findings, [m.training for m in model.modules()], torch.get_rng_state().tolist()
    assert after == before
    assert all(parameter.grad is None for parameter in model.parameters())
    assert type(model(torch.tensor([[5, 6, 7]])).logits) is not torch.Tensor


def test_the_probe_under_autocast_cuts_no_gradient():
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**Collator()(make_samples())).loss
        return gradients(model, loss)

    unpatched, model = run(build("llama").train()), build("llama").train()
    _, report, _ = start_packing(model)
    for name, found in run(model)[1].items():
        assert (found - unpatched[1][name]).norm() < 0.05 * unpatched[1][name].norm()
    assert findings(report, "fixed") == PACKED


def test_a_packed_batch_can_be_split_into_its_rows():
    model = build("llama")
    batch = Collator(model=model, pack=True)(make_samples())
    parts = [{k: v.split(2)[n] for k, v in batch.items()} for n in range(2)]
    assert_close(torch.cat([model(**part).logits for part in parts]), model(**batch).logits)


@pytest.mark.filterwarnings("ignore:fixkit")
def test_conversations_are_packed_with_their_labels():
    tokenizer, model = chats.tokenizer(padding_side="left"), build("llama", vocab_size=chats.VOCAB)
    samples = [chats.chat("q", "a" * size) for size in (40, 1, 2, 9)]
    batch = Collator(tokenizer, model=model, pack=True)(samples)
    alone = [{k: v[0].tolist() for k, v in Collator(tokenizer)([s]).items()} for s in samples]
    counts = [sum(label != -100 for label in sample["labels"]) for sample in alone]
    losses = [model(**Collator()([sample])).loss for sample in alone]
    expected = sum(loss * n for loss, n in zip(losses, counts, strict=True)) / sum(counts)
    assert len(batch["input_ids"]) < 4
    assert_close(model(**batch).loss, expected)


def test_the_load_of_experts_is_counted_over_real_tokens():
    model, batch = build("experts", output_router_logits=True), Collator()(make_samples())
    unpatched = gradients(model, model(**batch).loss)
    _, report, _ = start_packing(model)
    assert_close(gradients(model, model(**batch).loss), unpatched)
    assert findings(report, "fixed") == PACKED


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "sliding"])
def test_adapters_and_checkpointing_are_packed(name, reentrant):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(build(name), settings).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    expected = apart(model, make_samples())
    batch = Collator(model=model, pack=True)(make_samples())
    assert_close(gradients(model, model(**batch).loss), expected)
    _, report, _ = start_packing(model)
    assert_close(gradients(model, model(**Collator()(make_samples())).loss), expected)
    assert findings(report, "fixed") == PACKED


@pytest.mark.parametrize("name", ["llama", "gpt2", "sliding", "roberta decoder"])
def test_samples_padded_on_the_left_are_packed(name):
    model = build(name, n_positions=32)
    expected = apart(model, make_samples())
    tokenizer = SimpleNamespace(pad_token_id=1, padding_side="left")
    batch = Collator(tokenizer, model=model)(make_samples())
    assert not batch["attention_mask"][:, 0].all()
    _, report, _ = start_packing(model)
    assert_close(gradients(model, model(**batch).loss), expected)
    assert findings(report, "fixed") == PACKED


def test_an_unpatched_trainer_accumulates_packed_batches_from_a_worker():
    def run(pack):
        model = tiny.llama()
        args = {"gradient_accumulation_steps": 2, "max_steps": 2, "dataloader_num_workers": pack}
        collator = Collator(model=model, pack=pack)
        # Without fixkit, the Trainer may count a sample's first label as a label token.
        data = [
            {**sample, "labels": [-100, *sample["labels"][1:]]}
            for sample in make_samples(LENGTHS * 3)
        ]
        tiny.trainer(model, args=args, train_dataset=data, data_collator=collator).train()
        return model.state_dict()

    assert_close(run(1), run(0))


def test_only_training_calls_are_packed_and_only_while_it_lasts():
    model, batch = build("llama"), Collator()(make_samples())
    prompts = {"input_ids": batch["input_ids"].flip(1), "max_new_tokens": 2, "do_sample": False}
    prompts["attention_mask"] = batch["attention_mask"].flip(1)
    unpatched = model.generate(**prompts)
    steps, report, shapes = start_packing(model)
    assert torch.equal(model.train().generate(**prompts), unpatched)
    with torch.no_grad():
        model.eval()(**batch)
    assert shapes[-1] == (7, 11)
    steps.close()
    model.train()(**batch)
    assert shapes[-1] == (7, 11)
    assert not findings(report, "warning")


@pytest.mark.parametrize(
    ("change", "topic"),
    [
        ({"attention_mask": None}, "no 2D attention_mask"),
        ({"attention_mask": torch.tensor([[1, 0, 1], [1, 0, 0]])}, "gap in attention_mask"),
        ({"position_ids": torch.tensor([[0, 5, 6], [0, 1, 2]])}, "custom position_ids"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_a_call_that_cannot_be_packed_runs_as_it_is(change, topic):
    model, batch = build("llama"), {**Collator()(make_samples([3, 1])), **change}
    unpatched = model(**batch).logits
    _, report, _ = start_packing(model)
    assert torch.equal(model(**batch).logits, unpatched)
    assert findings(report, "warning") == {("collate.pack", f"packing: {topic}")}


def test_a_loss_that_reads_padding_stops():
    model, batch = build("llama"), Collator()(make_samples())
    start_packing(model)
    with pytest.raises(FixkitError, match="labels of padding"):
        model(**{**batch, "labels": batch["input_ids"]}).loss.backward()


def test_a_collator_that_packs_leaves_a_trainers_predictions_one_for_each_sample():
    def run(pack):
        model = tiny.llama()
        collator = Collator(tiny.tokenizer(), model=model, pack=pack)
        trainer = tiny.trainer(
            model, train_dataset=make_samples(LENGTHS * 2), data_collator=collator
        )
        report = fixkit.apply(trainer, tiny.CHUNKED)
        trainer.train()
        assert findings(report, "fixed") == (PACKED if pack else set())
        return model.state_dict(), trainer.predict(make_samples()).predictions

    assert_close(run(True), run(False))
