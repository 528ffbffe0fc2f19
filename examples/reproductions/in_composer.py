"""Faults of Composer's Trainer without fixkit, each on a CPU with a tiny model.

python in_composer.py [--patched] [FAULT...]

It needs composer and transformers, and downloads nothing. Each function returns whether its fault
is present, and what happened.
With --patched, each runs with its own patch, patches/composer_FAULT.py, and no other.
"""

import argparse
import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from composer import Callback, Logger, State, Trainer
from composer.devices import Device
from composer.models import HuggingFaceModel
from composer.utils.parallelism import FSDP2Config, ParallelismConfig
from tokenizers import Tokenizer, models
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

Result = tuple[bool, str]
VOCAB = 512


def loss() -> Result:
    """The loss holds a [tokens, vocabulary] tensor: 4 GB for 8,192 tokens of Llama 3."""
    sizes = [0]

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        fit(HuggingFaceModel(llama()), [sample(32)] * 2)
    logits = 2 * 31 * VOCAB
    seen = f"Backward keeps a tensor of {max(sizes):,} values. The labels need {logits:,} logits."
    return max(sizes) >= logits, seen


def precision() -> Result:
    """amp_fp16 cannot train a model that was loaded in fp16."""

    class AnyPrecision(Device):
        """A CPU shim: DeviceCPU refuses every precision but fp32."""

        dist_backend, name, _device = "gloo", "cpu", torch.device("cpu")

        def module_to_device(self, module: nn.Module) -> nn.Module:
            return module

        def tensor_to_device(self, tensor: Tensor) -> Tensor:
            return tensor

    class Scaler(Callback):
        """A CPU shim: Composer's gradient scaler turns itself off without CUDA."""

        def after_load(self, state: State, logger: Logger) -> None:
            state.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    model = HuggingFaceModel(llama().half())
    settings = {"precision": "amp_fp16", "device": AnyPrecision(), "callbacks": [Scaler()]}
    return raises("unscale FP16", lambda: fit(model, [sample(8)] * 2, **settings))


def init() -> Result:
    """Under FSDP, weights that are loaded on the meta device are lost, and it trains."""
    checkpoint = {f"model.{name}": 2 * value for name, value in llama().state_dict().items()}
    with torch.device("meta"):
        model = HuggingFaceModel(llama())
    matched = model.load_state_dict(checkpoint)
    model.param_init_fn = lambda module: None  # So as not to overwrite what was loaded.
    to_empty = nn.Module.to_empty

    def on_cpu(module: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
        """A CPU shim: Composer calls to_empty(device="cuda"). There is one gloo rank."""
        return to_empty(module, device="cpu" if device == "cuda" else device, recurse=recurse)

    fsdp = ParallelismConfig(fsdp2=FSDP2Config(mixed_precision="FULL"))
    with mock.patch.object(nn.Module, "to_empty", on_cpu), mock.patch.dict(os.environ):
        try:
            fit(model, [sample(8)] * 2, lr=0.0, parallelism_config=fsdp)
            loaded = [checkpoint[k].equal(v.full_tensor()) for k, v in model.named_parameters()]
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    weights = "those weights" if all(loaded) else "uninitialised memory"
    return not all(loaded), f"load_state_dict says {matched}. It trains on {weights}."


def tokenizer() -> Result:
    """By default, added tokens are refused before any algorithm can grow the embeddings."""
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2")
    words.add_special_tokens({"pad_token": "<pad>"})
    return raises(
        "number of tokens", lambda: fit(HuggingFaceModel(llama(), words), [sample(8)] * 2)
    )


def collate() -> Result:
    """Samples of different lengths fail at the first batch. The error is torch's own."""
    return raises("equal size", lambda: fit(HuggingFaceModel(llama()), [sample(8), sample(5)]))


def splitting() -> Result:
    """torch collates a sample's list of 3 items into 3 tensors. Composer counts 3 samples."""
    samples = [{**sample(8), "turns": [torch.arange(4)] * 3}] * 2
    model = HuggingFaceModel(llama())
    return raises("batch size", lambda: fit(model, samples, device_train_microbatch_size=1))


def accumulation() -> Result:
    """A microbatch of 2 label tokens counts as much as one of 15, even when counting by tokens."""

    def update(size: int) -> Tensor:
        model, samples = llama(), [sample(16, labelled=15), sample(16, labelled=2)]
        settings = {"device_train_microbatch_size": size, "accumulate_train_batch_on_tokens": True}
        fit(HuggingFaceModel(model), samples, **settings)
        return parameters_to_vector(model.parameters()) - parameters_to_vector(llama().parameters())

    whole, accumulated = update(2), update(1)
    error = ((accumulated - whole).norm() / whole.norm()).item()
    return error > 0.01, f"Two microbatches give an update {error:.0%} away from one batch's."


def health() -> Result:
    """A model with NaN weights trains to the end, unless one has added a NaNMonitor."""
    model = llama()
    nn.init.constant_(model.lm_head.weight, torch.nan)
    try:
        state = fit(HuggingFaceModel(model), [sample(8)] * 10, max_duration="5ba")
    except Exception as error:
        return False, f"The run was stopped: {error}"
    steps = state.timestamp.batch.value
    return steps == 5, f"It took {steps} of 5 steps."


def llama() -> Any:
    """Return a tiny model, with the same weights each time."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config)


def sample(length: int, labelled: int | None = None) -> dict[str, Tensor]:
    """Return a sample with labels for its last ``labelled`` tokens."""
    ids = torch.arange(3, 3 + length)
    labels = ids.clone()
    labels[: length - (labelled or length - 1)] = -100
    return {"input_ids": ids, "labels": labels}


def fit(model: HuggingFaceModel, samples: list[Any], lr: float = 0.1, **changes: Any) -> State:
    """Take one step of plain SGD on a batch of two, unless ``changes`` say otherwise."""
    settings = {"max_duration": "1ba", "device": "cpu", "progress_bar": False, "run_name": "run"}
    settings |= {"optimizers": torch.optim.SGD(model.parameters(), lr), **changes}
    trainer = Trainer(model=model, train_dataloader=DataLoader(samples, 2), **settings)
    try:
        trainer.fit()
    finally:
        trainer.close()
    return trainer.state


def raises(text: str, run: Callable[[], object]) -> Result:
    """The fault is present if ``run`` raises with ``text``. Any other error goes through."""
    try:
        run()
    except Exception as error:
        if text not in str(error):
            raise
        return True, f"{type(error).__name__}: {error}"
    return False, "It trains."


FAULTS = {
    fault.__name__: fault
    for fault in (loss, precision, init, tokenizer, collate, splitting, accumulation, health)
}


@contextlib.contextmanager
def patched(name: str) -> Iterator[None]:
    """Keep one fault's patch on inside the block."""
    file = Path(__file__).resolve().parent / "patches" / f"composer_{name}.py"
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
