"""Peak memory and time of a Ludwig training step, without and with fixkit. Linux only.

Both run in this process, through ``LudwigModel.train``, in alternating rounds. A step includes the
optimizer and Ludwig's training metrics. The model has one small layer, so the logits dominate.
"""

import argparse
import statistics
import tempfile
import time

import pandas as pd
import torch
import transformers
from ludwig.api import LudwigModel
from ludwig.callbacks import Callback
from measure import MIB, peak_above_rest
from tokenizers import Tokenizer, models, pre_tokenizers

import fixkit

FILES = ("training_description", "training_statistics", "progress", "log", "model")


def save_base(folder, options):
    """Save a model whose tokenizer Ludwig handles by itself, so that both get the same batches."""
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, options.vocabulary))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = {"pad_token": "<pad>", "unk_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.hidden,
        intermediate_size=options.hidden,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def table(options):
    def text(length):
        return " ".join(f"w{i}" for i in torch.randint(3, options.vocabulary, [length]).tolist())

    prompt = max(1, round(options.length * (1 - options.target_share)))
    count = options.batch * (options.steps + 1)
    samples = [(text(prompt), text(options.length - prompt - 1)) for _ in range(count)]
    return pd.DataFrame(samples, columns=["prompt", "answer"])


class Gauge(Callback):
    """Measures each step but the first, which makes the optimizer's state."""

    def __init__(self):
        self.steps = []

    def on_train_start(self, *args, **kwargs):
        self.first = True

    def on_epoch_start(self, trainer, *args, **kwargs):
        step = trainer.train_step  # By now with fixkit's own work around it.

        def measured(*args, **kwargs):
            found = {}

            def work():
                cpu, wall = time.process_time(), time.perf_counter()
                found["result"] = step(*args, **kwargs)
                found["times"] = time.process_time() - cpu, time.perf_counter() - wall

            peak = peak_above_rest(work)
            if not self.first:
                self.steps.append((peak, *found["times"]))
            self.first, self.loss = False, found["result"][0].item()
            return found["result"]

        trainer.train_step = measured


def train(folder, samples, options, gauge, fixed):
    config = {
        "model_type": "llm",
        "base_model": folder,
        "input_features": [{"name": "prompt", "type": "text"}],
        "output_features": [{"name": "answer", "type": "text"}],
        "trainer": {"type": "finetune", "epochs": 1, "batch_size": options.batch},
        "generation": {"max_new_tokens": 8},
        "backend": {"type": "local"},
    }
    model = LudwigModel(config, callbacks=[gauge])
    if fixed:
        fixkit.apply(model, {"report": False})
    skips = {f"skip_save_{name}": True for name in FILES}
    model.train(training_set=samples, output_directory=f"{folder}/out", **skips)
    return gauge.loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--vocabulary", type=int, default=50_257)
    parser.add_argument("--hidden", type=int, default=64)
    labelled = "the fraction of tokens that have a label; 1 is the worst for fixkit"
    parser.add_argument("--target-share", type=float, default=1.0, help=labelled)
    parser.add_argument("--steps", type=int, default=3, help="measured steps in a round")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    torch.manual_seed(0)
    gauges, losses = {"ludwig": Gauge(), "fixkit": Gauge()}, {}
    with tempfile.TemporaryDirectory() as folder:
        save_base(folder, options)
        samples = table(options)
        for _ in range(options.rounds):
            for name, gauge in gauges.items():
                losses[name] = train(folder, samples.copy(), options, gauge, name == "fixkit")

    print(f"{vars(options)}, {torch.get_num_threads()} thread(s)")
    print(f"{'':8}{'peak MiB':>10}{'CPU s':>8}{'wall s':>8}{'CPU / ludwig':>14}{'last loss':>11}")
    baseline = statistics.median(step[1] for step in gauges["ludwig"].steps)
    for name, gauge in gauges.items():
        peaks, cpus, walls = zip(*gauge.steps, strict=True)
        cpu, wall = statistics.median(cpus), statistics.median(walls)
        times = f"{cpu:8.2f}{wall:8.2f}{cpu / baseline:14.2f}"
        print(f"{name:8}{max(peaks) / MIB:10.0f}{times}{losses[name]:11.5f}")


if __name__ == "__main__":
    main()
