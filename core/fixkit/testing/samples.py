"""A tiny model, its tokenizer and its data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

Row = dict[str, list[int]]
Batch = dict[str, torch.Tensor]
Loss = Callable[[Any, Batch], torch.Tensor]

ADAM: dict[str, Any] = {"optimizer": "adamw", "lr": 1e-2}
VOCAB, LENGTH = 256, 24
PAD, EOS = 0, 1
FILL = {"input_ids": PAD, "attention_mask": 0, "labels": -100}
TARGETS = (2, 5, 9, 20, 3, 17, 4, 4, 12, 2, 19)


def llama(seed: int = 0, **changes: Any) -> Any:
    torch.manual_seed(seed)
    sizes: Any = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 32}
    sizes["max_position_embeddings"] = 512  # Old releases keep a rotary table of that length.
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    ids = {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": PAD}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**{**sizes, **layers, **ids, **changes})
    )


def tokenizer(pad: bool = True) -> Any:
    """One token a word, so that ``decode`` and ``encode`` undo each other. It has no BOS."""
    words = ["<pad>", "</s>", *(f"w{i}" for i in range(2, VOCAB))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
        **{"pad_token": "<pad>"} if pad else {},
    )


def rows(count: int = 16, ragged: bool = False, targets: Sequence[int] = TARGETS) -> list[Row]:
    """Samples that count upwards. The answer's length, EOS included, goes round ``targets``."""
    result = []
    for row in range(count):
        answer = targets[row % len(targets)]
        length = answer + 1 + row % 3 if ragged else LENGTH
        ids = [2 + (7 * row + i) % (VOCAB - 2) for i in range(length - 1)] + [EOS]
        labels = [-100] * (length - answer) + ids[length - answer :]
        result.append({"input_ids": ids, "attention_mask": [1] * length, "labels": labels})
    return result


def mean_loss(model: Any, batch: Batch) -> torch.Tensor:
    """The step that most scripts have."""
    loss: torch.Tensor = model(**batch).loss
    return loss


def stack(samples: Sequence[Row]) -> Batch:
    """A collator that cannot pad."""
    return {key: torch.stack([torch.tensor(one[key]) for one in samples]) for key in samples[0]}


def pad(samples: Sequence[Row]) -> Batch:
    width = max(len(one["input_ids"]) for one in samples)
    return {
        key: torch.tensor([one[key] + [fill] * (width - len(one[key])) for one in samples])
        for key, fill in FILL.items()
    }
