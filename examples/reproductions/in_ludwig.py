"""Faults of Ludwig without fixkit in fine-tuning an LLM, each on a CPU with a tiny model.

python in_ludwig.py [--patched] [FAULT...]

It needs ludwig[llm], downloads nothing, and uses no shim. Each function returns whether its fault
is present, and what happened.
With --patched, each runs with its own patch, patches/ludwig_FAULT.py, and no other.
"""

import argparse
import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from ludwig.api import LudwigModel
from ludwig.callbacks import Callback
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils import parameters_to_vector

Result = tuple[bool, str]
VOCAB = 512
WORDS = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCAB))]
LONG = ("w3 w4", " ".join(WORDS[10:40]))  # A prompt and its answer.
SHORT = (" ".join(WORDS[40:71]), "w5")  # As many tokens, so that a batch needs no padding.


def loss() -> Result:
    """The loss holds a [tokens, vocabulary] tensor: 4 GB for 8,192 tokens of Llama 3."""
    sizes = [0]

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor

    with base() as folder, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        train(folder, [LONG] * 4)
    logits = 2 * 31 * VOCAB
    seen = f"Backward keeps a tensor of {max(sizes):,} values. The labels need {logits:,} logits."
    return max(sizes) >= logits, seen


def init() -> Result:
    """A saved LLM does not load: the schema rejects the "adapters: null" that was saved."""
    with base() as folder:
        train(folder, [LONG] * 4).save(f"{folder}/saved")
        return raises("None is not of type", lambda: LudwigModel.load(f"{folder}/saved"))


def tokenizer() -> Result:
    """A tokenizer with no BOS, as Falcon and Qwen have, crashes remove_left_padding."""
    with base(bos_token=None) as folder:
        return raises("must be Tensor, not bool", lambda: train(folder, [LONG] * 4))


def collate() -> Result:
    """Where pad is EOS, a prompt loses all up to its last EOS: a chat loses its earlier turns."""
    inputs = Inputs()
    with base(pad_token="</s>") as folder:
        train(folder, [("w3 w4 </s> w5 w6", "w7")] * 4, inputs)
    text = " ".join(WORDS[token] for token in inputs.seen[0]["input_ids"][0])
    return "w3 w4" not in text, f"Of 'w3 w4 </s> w5 w6' and 'w7', the model gets '{text}'."


def padding() -> Result:
    """Batches are padded with id 0. Where that is not the pad id, the model attends to it."""
    inputs = Inputs()
    with base(pad_token="w511") as folder:
        train(folder, [("w3", "w4"), ("w3 w4 w5 w6", "w7")] * 2, inputs)
    ids, mask = (inputs.seen[0][key][0].tolist() for key in ("input_ids", "attention_mask"))
    return sum(mask) > 3, f"A sample of 3 tokens reaches the model as {ids}, with the mask {mask}."


def accumulation() -> Result:
    """In gradient accumulation, a microbatch of 2 label tokens counts as much as one of 31."""

    def update(batch_size: int) -> Tensor:
        settings = {"batch_size": batch_size, "gradient_accumulation_steps": 4 // batch_size}
        with base() as folder:
            return change(train(folder, [LONG, LONG, SHORT, SHORT], **settings))

    whole, accumulated = update(4), update(2)
    error = ((accumulated - whole).norm() / whole.norm()).item()
    return error > 0.01, f"Two microbatches give an update {error:.0%} away from one batch's."


def last_window() -> Result:
    """Gradients still accumulating at an epoch's end are dropped, unless a checkpoint is due."""

    def update(samples: list[tuple[str, str]]) -> Tensor:
        settings = {"gradient_accumulation_steps": 2, "steps_per_checkpoint": 2}
        with base() as folder:
            return change(train(folder, samples, **settings))

    dropped = torch.equal(update([LONG] * 4 + [SHORT] * 2), update([LONG] * 6))
    effect = "leaves no trace in" if dropped else "changes"
    return dropped, f"The last of an epoch's three microbatches {effect} the weights."


def health() -> Result:
    """A model with NaN weights trains on: Ludwig looks for them only at a checkpoint."""
    model, inputs = llama(), Inputs()
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    ending = ""
    with base(model) as folder:
        try:
            train(folder, [LONG] * 10, inputs)
        except Exception as error:
            ending = f" Then {type(error).__name__}: {error}"
    return len(inputs.seen) >= 5, f"It ran {len(inputs.seen)} of 5 batches.{ending}"


class Inputs(Callback):
    """Notes the arguments of the transformers model in each training step."""

    def __init__(self) -> None:
        self.seen: list[dict[str, Any]] = []

    def on_trainer_train_setup(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer.model.model.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if model.training and torch.is_grad_enabled():
            self.seen.append(kwargs)


def llama() -> Any:
    """Return a tiny model, with the same weights each time."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config)


@contextlib.contextmanager
def base(model: Any = None, **changes: str | None) -> Iterator[str]:
    """Yield the folder of a base model. But for ``changes``, its tokenizer suits Ludwig."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = {"pad_token": "<pad>", "unk_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles | changes)
    with tempfile.TemporaryDirectory() as folder:
        words.save_pretrained(folder)
        (model or llama()).save_pretrained(folder)
        yield folder


def train(folder: str, samples: list[tuple[str, str]], *callbacks: Any, **changes: Any) -> Any:
    """Train for an epoch with plain SGD, on batches of two unless ``changes`` say otherwise."""
    trainer = {"type": "finetune", "epochs": 1, "batch_size": 2, "eval_batch_size": 2}
    trainer |= {"should_shuffle": False, "learning_rate": 0.1, "optimizer": {"type": "sgd"}}
    config = {
        "model_type": "llm",
        "base_model": folder,
        "input_features": [{"name": "prompt", "type": "text"}],
        "output_features": [{"name": "answer", "type": "text"}],
        "trainer": {**trainer, "gradient_clipping": {"clipglobalnorm": None}, **changes},
        "generation": {"max_new_tokens": 32},
        "backend": {"type": "local"},
    }
    files = ["training_description", "training_statistics", "progress", "log", "model"]
    model = LudwigModel(config, callbacks=list(callbacks))
    model.train(
        training_set=pd.DataFrame(samples, columns=["prompt", "answer"]),
        output_directory=f"{folder}/results",
        **{f"skip_save_{name}": True for name in [*files, "processed_input"]},
    )
    return model


def change(trained: Any) -> Tensor:
    """Return how far training has moved each weight."""
    after = parameters_to_vector(trained.model.model.parameters()).cpu()
    return after - parameters_to_vector(llama().parameters())


def raises(text: str, run: Callable[[], object]) -> Result:
    """The fault is present if ``run`` raises with ``text``. Any other error goes through."""
    try:
        run()
    except Exception as error:
        if text not in str(error):
            raise
        return True, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return False, "It runs."


FAULTS = {
    fault.__name__: fault
    for fault in (loss, init, tokenizer, collate, padding, accumulation, last_window, health)
}


@contextlib.contextmanager
def patched(name: str) -> Iterator[None]:
    """Keep one fault's patch on inside the block."""
    file = Path(__file__).resolve().parent / "patches" / f"ludwig_{name}.py"
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(patch := importlib.util.module_from_spec(spec))
    with contextlib.ExitStack() as stack:
        for override in patch.PATCHES:
            stack.enter_context(override)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("faults", nargs="*", help=f"any of {', '.join(FAULTS)}; by default all")
    parser.add_argument("--patched", action="store_true", help="run each with its patch")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.faults if name not in FAULTS]:
        parser.error(f"No fault is called {unknown[0]}. Choose from: {', '.join(FAULTS)}.")
    for name in options.faults or FAULTS:
        with patched(name) if options.patched else contextlib.nullcontext():
            present, seen = FAULTS[name]()
        print(f"{name}: {'PRESENT' if present else 'absent'}. {seen}")


if __name__ == "__main__":
    main()
