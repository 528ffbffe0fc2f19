"""Faults of the transformers Trainer without fixkit, each on a CPU with a tiny model.

python in_hf.py [--patched] [FAULT...]

It needs transformers and accelerate, and downloads nothing. Each function returns whether its fault
is present, and what happened.
With --patched, each runs with its own patch, patches/hf_FAULT.py, and no other.
"""

import argparse
import contextlib
import importlib.util
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState
from tokenizers import Tokenizer, models
from torch.nn.utils import parameters_to_vector
from transformers import Trainer

Result = tuple[bool, str]
VOCAB = 512


def loss() -> Result:
    """The loss holds a [tokens, vocabulary] tensor: 4 GB for 8,192 tokens of Llama 3."""
    sizes = [0]

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        train(llama(), [sample(32)] * 2)
    logits = 2 * 31 * VOCAB
    seen = f"Backward keeps a tensor of {max(sizes):,} values. The logits have {logits:,}."
    return max(sizes) >= logits, seen


def precision() -> Result:
    """fp16=True cannot train a model that was loaded in fp16."""

    class WithScaler(Trainer):
        """A CPU shim: Accelerate makes its gradient scaler only on an accelerator."""

        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
            self.accelerator.native_amp = True

    model = llama().half()
    return raises("unscale FP16", lambda: train(model, [sample(8)] * 2, WithScaler, fp16=True))


def init() -> Result:
    """Weights that are loaded into a model on the meta device do not reach the Trainer."""
    with torch.device("meta"):
        model = llama()
    matched = model.load_state_dict(llama().state_dict())
    present, seen = raises("meta tensor", lambda: train(model, [sample(8)] * 2, learning_rate=0.0))
    present = present or not torch.equal(model.lm_head.weight, llama().lm_head.weight)
    return present, f"load_state_dict says {matched}. {seen}"


def tokenizer() -> Result:
    """A tokenizer with no pad token, as GPT-2, Llama and Falcon have, cannot make a batch."""
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2")
    collator = transformers.DataCollatorForSeq2Seq(words)
    samples = [sample(8), sample(5)]
    return raises("padding token", lambda: train(llama(), samples, words=words, collator=collator))


def collate() -> Result:
    """The default collator cannot batch samples of different lengths."""
    return raises("expected sequence of length", lambda: train(llama(), [sample(8), sample(5)]))


def accumulation() -> Result:
    """With a loss of one's own, a microbatch of 2 label tokens counts like one of 15."""

    class OwnLoss(Trainer):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            self.model_accepts_loss_kwargs = False  # Says that the loss is a mean of its batch.

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            return model(**inputs).loss

    def update(batch_size: int) -> torch.Tensor:
        model, samples = llama(), [sample(16, labelled=15), sample(16, labelled=2)]
        accumulate = {"gradient_accumulation_steps": 2 // batch_size}
        train(model, samples, OwnLoss, per_device_train_batch_size=batch_size, **accumulate)
        return parameters_to_vector(model.parameters()) - parameters_to_vector(llama().parameters())

    whole, accumulated = update(2), update(1)
    error = ((accumulated - whole).norm() / whole.norm()).item()
    return error > 0.01, f"Two microbatches give an update {error:.0%} away from one batch's."


def health() -> Result:
    """A model with NaN weights trains to the end, and its loss is logged as a number."""
    model = llama()
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    try:
        state = train(model, [sample(8)] * 2, max_steps=5).state
    except Exception as error:
        return False, f"The run was stopped: {error}"
    losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
    return state.global_step == 5, f"It took {state.global_step} of 5 steps, and logged {losses}."


def llama() -> Any:
    """Return a tiny model, with the same weights each time."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config)


def sample(length: int, labelled: int | None = None) -> dict[str, list[int]]:
    """Return a sample whose last tokens are its label tokens."""
    ids, prompt = list(range(3, 3 + length)), length - (labelled or length - 1)
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def train(
    model: Any,
    samples: list[Any],
    kind: type[Trainer] = Trainer,
    words: Any = None,
    collator: Any = None,
    **changes: Any,
) -> Trainer:
    """Take one step of plain SGD on a batch of two, unless ``changes`` say otherwise."""
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "optim": "sgd"}
    settings |= {"learning_rate": 0.1, "max_grad_norm": 1e6, "logging_steps": 1, "use_cpu": True}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        try:
            args = transformers.TrainingArguments(folder, **settings | changes)
            data = {"train_dataset": samples, "processing_class": words, "data_collator": collator}
            trainer = kind(model=model, args=args, **data)
            trainer.train()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)  # It keeps the precision.
    return trainer


def raises(text: str, run: Callable[[], object]) -> Result:
    """The fault is present if ``run`` raises with ``text``. Any other error goes through."""
    try:
        run()
    except Exception as error:
        if text not in str(error):
            raise
        return True, f"{type(error).__name__}: {error}"
    return False, "It trains."


FAULTS = {f.__name__: f for f in (loss, precision, init, tokenizer, collate, accumulation, health)}


@contextlib.contextmanager
def patched(name: str) -> Iterator[None]:
    """Keep one fault's patch on inside the block."""
    file = Path(__file__).resolve().parent / "patches" / f"hf_{name}.py"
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
