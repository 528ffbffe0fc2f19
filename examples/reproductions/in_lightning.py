"""Faults of a Lightning Trainer without fixkit, each on a CPU with a tiny model.

python in_lightning.py [--patched] [FAULT...]

It needs lightning, and transformers for the fault "tokenizer". It downloads nothing. Each function
returns whether its fault is present, and what happened.
With --patched, each runs with its own patch, patches/lightning_FAULT.py, and no other.
"""

import argparse
import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

Result = tuple[bool, str]
VOCAB = 512


class LanguageModel(L.LightningModule):
    """Predicts each token from the one before. It has the same weights each time."""

    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lm_head, self.lr = nn.Embedding(VOCAB, 16), nn.Linear(16, VOCAB), lr

    def get_output_embeddings(self) -> nn.Module:
        """Name the head, as a transformers model does."""
        return self.lm_head

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        logits = self.lm_head(self.embed(batch["input_ids"][:, :-1]))
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr)


def loss() -> Result:
    """The loss holds a [tokens, vocabulary] tensor: 4 GB for 8,192 tokens of Llama 3."""
    sizes = [0]

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        fit(LanguageModel(), DataLoader([sample(32)] * 2, 2))
    logits = 2 * 31 * VOCAB
    seen = f"Backward keeps a tensor of {max(sizes):,} values. The logits have {logits:,}."
    return max(sizes) >= logits, seen


def precision() -> Result:
    """Mixed precision, 16-mixed, cannot train a model that was loaded in fp16."""
    # A CPU shim: there Lightning turns precision="16-mixed" into bf16, which has no scaler.
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    model, loader = LanguageModel().half(), DataLoader([sample(8)] * 2, 2)
    return raises("unscale FP16", lambda: fit(model, loader, plugins=[plugin]))


def init() -> Result:
    """Weights that are loaded on the meta device are replaced by random ones, and it trains."""

    class Sharded(LanguageModel):
        def configure_model(self) -> None:
            for layer in (self.embed, self.lm_head):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    checkpoint = {name: 2 * value for name, value in LanguageModel().state_dict().items()}
    with torch.device("meta"):
        model = Sharded(lr=0.0)
    matched = model.load_state_dict(checkpoint)
    # A CPU shim: a group of one gloo rank, in this process, stands in for the GPUs.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fit(model, DataLoader([sample(8)] * 2, 2), strategy=ModelParallelStrategy(1, 1))
        lost = not torch.equal(model.lm_head.weight.full_tensor(), checkpoint["lm_head.weight"])
    finally:
        dist.destroy_process_group()
    weights = "other weights" if lost else "those weights"
    return lost, f"load_state_dict says {matched}. It trains on {weights}."


def tokenizer() -> Result:
    """A tokenizer with no pad token fails at the first batch. The error is transformers' own."""
    import transformers
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    model = LanguageModel()
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2")
    samples = [{key: value.tolist() for key, value in sample(length).items()} for length in (8, 5)]
    loader = DataLoader(samples, 2, collate_fn=transformers.DataCollatorForSeq2Seq(model.tokenizer))
    return raises("padding token", lambda: fit(model, loader))


def collate() -> Result:
    """Samples of different lengths fail at the first batch. The error is torch's own."""
    return raises("equal size", lambda: fit(LanguageModel(), DataLoader([sample(8), sample(5)], 2)))


def accumulation() -> Result:
    """Under accumulate_grad_batches, a microbatch of 2 label tokens counts like one of 15."""

    def update(batch_size: int) -> Tensor:
        model, samples = LanguageModel(), [sample(16, labelled=15), sample(16, labelled=2)]
        before = parameters_to_vector(model.parameters())
        fit(model, DataLoader(samples, batch_size), accumulate_grad_batches=2 // batch_size)
        return parameters_to_vector(model.parameters()) - before

    whole, accumulated = update(2), update(1)
    error = ((accumulated - whole).norm() / whole.norm()).item()
    return error > 0.01, f"Two microbatches give an update {error:.0%} away from one batch's."


def health() -> Result:
    """A model with NaN weights trains to the end."""
    model = LanguageModel()
    nn.init.constant_(model.lm_head.weight, torch.nan)
    try:
        steps = fit(model, DataLoader([sample(8)] * 10, 2), max_steps=5).global_step
    except Exception as error:
        return False, f"The run was stopped: {error}"
    return steps == 5, f"It took {steps} of 5 steps."


def sample(length: int, labelled: int | None = None) -> dict[str, Tensor]:
    """Return a sample whose last tokens are its label tokens."""
    ids = torch.arange(3, 3 + length)
    labels = ids.clone()
    labels[: length - (labelled or length - 1)] = -100
    return {"input_ids": ids, "labels": labels}


def fit(model: LanguageModel, loader: DataLoader[Any], **changes: Any) -> L.Trainer:
    """Take one step, unless ``changes`` say otherwise."""
    settings = {"max_steps": 1, "accelerator": "cpu", "devices": 1, "logger": False}
    quiet = {f"enable_{name}": False for name in ("checkpointing", "progress_bar", "model_summary")}
    trainer = L.Trainer(**settings | quiet | changes)
    trainer.fit(model, loader)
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
    file = Path(__file__).resolve().parent / "patches" / f"lightning_{name}.py"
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
