"""Small models and their data: one in plain torch, and a Llama if a plugin can build it."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fixkit.commands.selftest.results import Skipped, Tensors, gradients
from fixkit.plugins import load_plugins

VOCABULARY, PAD, EOS = 256, 0, 1
FILL = {"input_ids": PAD, "attention_mask": 0, "labels": -100}

Sample = dict[str, list[int]]
Batch = dict[str, Tensor]

_LENGTHS = (30, 17, 4, 9, 6, 12, 3, 7)
_NO_TRANSFORMERS = "It needs transformers."


class Positions(nn.Module):
    """Adds a buffer that is computed and never saved, as rotary frequencies are."""

    waves: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        angles = torch.outer(torch.arange(float(max(_LENGTHS))), 0.7 ** torch.arange(float(width)))
        self.register_buffer("waves", angles.sin(), persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.waves[: hidden.shape[1]]


class TinyLM(nn.Module):
    """A model with tied embeddings, which returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        width = 32
        self.positions = Positions(width)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.body = nn.Linear(width, width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.tie_weights()

    def tie_weights(self) -> None:
        self.head.weight = self.embed.weight

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        hidden = self.positions(self.embed(input_ids))
        logits = self.head(torch.tanh(self.body(hidden)) * attention_mask.unsqueeze(-1))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def moved(model: Any, device: torch.device) -> Any:
    """Move either model to the device. On some backends, ``to`` unties weights."""
    model.to(device).tie_weights()
    return model


def meta_llama() -> Any:
    """Return a small Llama of transformers on the meta device, with tied embeddings."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    ids = {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": None}
    config = {"model_type": "llama", "tie_word_embeddings": True, **sizes, **layers, **ids}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = load_plugins().hook.fixkit_build_model(
            source=folder, dtype=torch.float32, lora_rank=None, checkpointing=False
        )
    if model is None:
        raise Skipped(_NO_TRANSFORMERS)
    return model


def llama() -> Any:
    """Return that Llama as its own constructor builds it, on the CPU."""
    model = meta_llama()
    return type(model)(copy.deepcopy(model.config))


def tokenizer_without_pad() -> Any:
    """Return a tokenizer of transformers for that Llama. Its words are ``w2`` to ``w255``."""
    words = ["<unk>", "</s>", *(f"w{index}" for index in range(2, VOCABULARY))]
    vocabulary = {word: index for index, word in enumerate(words)}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "</s>",
            "model_input_names": ["input_ids", "attention_mask"],
        },
        "config.json": {"model_type": "llama"},
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content))
        tokenizer = load_plugins().hook.fixkit_load_tokenizer(source=folder)
    if tokenizer is None:
        raise Skipped(_NO_TRANSFORMERS)
    return tokenizer


def samples() -> list[Sample]:
    """Return samples of different lengths: most start with a prompt that is ignored."""
    found = []
    for index, length in enumerate(_LENGTHS):
        ids = [2 + (37 * index + 5 * i) % (VOCABULARY - 2) for i in range(length - 1)] + [EOS]
        prompt = length // 3 if index % 3 else 0
        labels = [-100] * prompt + ids[prompt:]
        found.append({"input_ids": ids, "attention_mask": [1] * length, "labels": labels})
    return found


def padded(batch: Sequence[Sample]) -> Batch:
    """Pad on the right, without fixkit."""
    width = max(len(sample["input_ids"]) for sample in batch)
    return {
        key: torch.tensor([sample[key] + [fill] * (width - len(sample[key])) for sample in batch])
        for key, fill in FILL.items()
    }


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    """Move the batch to the model, and return the model's own loss."""
    device = next(model.parameters()).device
    output = model(**{key: value.to(device) for key, value in batch.items()})
    loss: Tensor = getattr(output, "loss", output)
    return loss


def step(model: nn.Module, batch: Batch) -> Tensors:
    """Return the loss and the gradients of one batch."""
    loss = loss_of(model, batch)
    torch.autograd.backward(loss)
    return {"loss": loss.detach(), **gradients(model)}


def step_one_at_a_time(model: nn.Module, batch: Sequence[Sample]) -> Tensors:
    """Return what a batch should give, with no padding: each label token counts the same."""
    counts = [sum(label >= 0 for label in sample["labels"][1:]) for sample in batch]
    losses = [loss_of(model, padded([s])) * n for s, n in zip(batch, counts, strict=True)]
    loss = torch.stack(losses).sum() / sum(counts)
    torch.autograd.backward(loss)
    return {"loss": loss.detach(), **gradients(model)}
