"""Tiny base models with tokenizers shaped like real ones, and a recorder of what they receive."""

import contextlib
import copy
import functools
from dataclasses import dataclass, field
from unittest import mock

import ludwig
import pandas as pd
import torch
import transformers
from ludwig.api import LudwigModel
from ludwig.config_validation.validation import get_validator
from ludwig.modules.loss_modules import NextTokenSoftmaxCrossEntropyLoss
from ludwig.trainers.trainer import Trainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import fixkit
from fixkit.testing import Meter

# For each config, jsonschema first checks Ludwig's own constant schema, which takes most of a small
# test's time. The configs are still checked against it.
get_validator().check_schema = lambda schema: None

IS_OLD = ludwig.__version__.startswith("0.10")
QUIET = {"report": False}
CONTEXT = 128
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nBe brief.<|im_end|>\n"
    "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
)
ROWS = pd.DataFrame(
    {
        "question": ["Sky?", "Two and two?", "A pet?", "Which way is up?"],
        "answer": ["Blue, mostly", "Four", "A small cat", "Up"],
    }
)
NO_FILES = {
    f"skip_save_{what}": True
    for what in ("training_description", "training_statistics", "progress", "log", "model")
}

_CHARACTERS = [*map(chr, range(ord("!"), ord("~") + 1)), "Ġ", "Ċ"]  # Then space and newline.
# The special tokens before the characters, those after them, and their roles.
_SHAPES = {
    "falcon": ([">>TITLE<<", "<|endoftext|>"], [], {"eos": "<|endoftext|>"}),
    "gpt2": ([], ["<|endoftext|>"], dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")),
    "llama": (["<unk>", "<s>", "</s>"], [], {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}),
    "qwen": (
        [],
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        {"pad": "<|endoftext|>", "eos": "<|im_end|>"},
    ),
    # What Ludwig gets right: pad is 0 and nothing else, and BOS exists but is never added.
    "healthy": (
        ["<pad>", "<s>", "</s>"],
        [],
        {"pad": "<pad>", "unk": "<pad>", "bos": "<s>", "eos": "</s>"},
    ),
}


def tokenizer(shape, template=None):
    """One token a character. ``template`` is what it puts around a text, such as ``<s> $A``."""
    if shape == "smol":
        return transformers.AutoTokenizer.from_pretrained(SMOL)
    first, last, roles = _SHAPES[shape]
    names = [*first, *_CHARACTERS, *last]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(first + last)
    if template := template or ("<s> $A" if shape == "llama" else None):
        specials = [(name, names.index(name)) for name in first + last]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    # Ludwig 0.10 chooses the pad token by the tokenizer's class.
    is_known = shape == "gpt2" and IS_OLD
    return (transformers.GPT2TokenizerFast if is_known else transformers.PreTrainedTokenizerFast)(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **{f"{role}_token": name for role, name in roles.items()},
    )


def save_base(folder, shape, words=None, seed=0, hidden=16, **changes):
    """Save a base model in ``folder``. GPT-2's has absolute positions."""
    words = words or tokenizer(shape)
    ids = {f"{role}_token_id": getattr(words, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    common = {"vocab_size": len(words), "initializer_range": 0.2, **ids, **changes}
    if shape == "gpt2":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes = {"n_embd": hidden, "n_layer": 1, "n_head": 2, "n_positions": CONTEXT}
        config = transformers.GPT2Config(**sizes, **dropouts, **common)
    else:
        sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": 1}
        more = {"num_attention_heads": 2, "max_position_embeddings": CONTEXT}
        config = transformers.LlamaConfig(**{**sizes, **more, **common})
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def config(base, template=None, trainer=None, **more):
    """One batch of ``ROWS`` an epoch, in order, with plain SGD."""
    return {
        "model_type": "llm",
        "base_model": base,
        "input_features": [{"name": "question", "type": "text"}],
        "output_features": [{"name": "answer", "type": "text"}],
        "generation": {"max_new_tokens": 16, "top_k": 1},
        "backend": {"type": "local"},
        "trainer": {
            "type": "finetune",
            "epochs": 1,
            "batch_size": 4,
            "eval_batch_size": 4,
            "should_shuffle": False,
            "learning_rate": 0.1,
            "optimizer": {"type": "sgd"},
            "gradient_clipping": {"clipglobalnorm": None},
            **(trainer or {}),
        },
        **({"prompt": {"template": template}} if template else {}),
        **more,
    }


def build(settings, fixes=QUIET):
    """Return a ``LudwigModel`` and its report. With ``fixes=None`` it is unpatched."""
    model = LudwigModel(copy.deepcopy(settings))
    return model, None if fixes is None else fixkit.apply(model, fixes)


def train(model, rows=ROWS, **options):
    return model.train(training_set=rows.copy(), **{**NO_FILES, **options})


def responses(model, rows=ROWS, **options):
    table, _ = model.predict(rows[["question"]].copy(), **options)
    return [one if isinstance(one, str) else one[0] for one in table["answer_response"]]


def weights(model):
    return {name: tensor.clone() for name, tensor in model.model.model.state_dict().items()}


def found(report, status, fix=None):
    return [f for f in report.findings if f.status == status and fix in (None, f.fix)]


def topics(report, status, fix=None):
    return {finding.topic for finding in found(report, status, fix)}


def settings_of(report, status, fix=None):
    return {finding.setting for finding in found(report, status, fix)}


def messages(report, status, fix=None):
    return " ".join(finding.message for finding in found(report, status, fix))


@contextlib.contextmanager
def metering():
    """Meter the trainer's loop alone: older releases read weights as tensors of single bytes."""
    meter, train = Meter(), Trainer.train

    def metered(*args, **kwargs):
        with meter:
            return train(*args, **kwargs)

    with mock.patch.object(Trainer, "train", metered):
        yield meter


@dataclass
class Seen:
    """What the base model and the loss received.

    Attributes:
        batches: The keyword arguments of each call that the loss followed, and its labels.
        prompts: The ids under the mask, for the first call of each generation.
    """

    batches: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    def rows(self, index=0):
        """Return each sample of a batch as the tokens under its mask, and the labels of those."""
        batch = self.batches[index]
        parts = zip(
            batch["input_ids"], batch["attention_mask"].bool(), batch["labels"], strict=True
        )
        return [(ids[mask].tolist(), labels[mask].tolist()) for ids, mask, labels in parts]


@contextlib.contextmanager
def recording():
    seen, last, undo = Seen(), {}, []

    def spy(kind, name, note):
        method = getattr(kind, name)

        def noting(self, *args, **kwargs):
            note(*args, **kwargs)
            return method(self, *args, **kwargs)

        undo.append((kind, name, vars(kind).get(name)))
        setattr(kind, name, functools.wraps(method)(noting))

    def on_loss(logits, labels):
        if torch.is_grad_enabled() and logits.requires_grad:
            seen.batches.append({**last, "labels": labels.clone()})

    def on_forward(*args, **kwargs):
        last.clear()
        last.update(kwargs)
        if fresh.pop("generation", False):
            ids, mask = kwargs["input_ids"][0], kwargs.get("attention_mask")
            seen.prompts.append((ids if mask is None else ids[mask[0].bool()]).tolist())

    fresh = {}
    for kind in (transformers.LlamaForCausalLM, transformers.GPT2LMHeadModel):
        spy(kind, "forward", on_forward)
        spy(kind, "generate", lambda *args, **kwargs: fresh.update(generation=True))
    spy(NextTokenSoftmaxCrossEntropyLoss, "forward", on_loss)
    try:
        yield seen
    finally:
        for kind, name, own in undo:
            setattr(kind, name, own) if own else delattr(kind, name)
