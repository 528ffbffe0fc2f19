"""Tiny models, a tokenizer and data for running the real Trainer."""

import inspect

import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, models, pre_tokenizers

VOCAB = 64
RELEASE = Version(transformers.__version__).release
UNWEIGHTED = ("loss", "loss.weigh_by_tokens", "accumulation warning")
CHUNKED = {"loss": {"chunk_tokens": 8}, "report": False}
_OLD_NAMES = {
    "use_cpu": "no_cuda",
    "eval_strategy": "evaluation_strategy",
    "processing_class": "tokenizer",
}


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 32}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
    config = transformers.LlamaConfig(**{**sizes, **layers, **ids, **changes})
    return transformers.LlamaForCausalLM(config)


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 32}
    config = transformers.T5Config(**sizes, num_layers=1, num_heads=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.BertForMaskedLM(config)


def tokenizer(pad=True):
    words = ["<pad>" if pad else "w0", "</s>", *(f"w{i}" for i in range(2, VOCAB))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
        **{"pad_token": "<pad>"} if pad else {},
    )


def rows(count=48, ragged=False):
    """Samples that count upwards and end in EOS. The number of label tokens varies."""
    result = []
    for index in range(count):
        length = 6 + index % 7 if ragged else 12
        ids = [2 + (7 * index + i) % (VOCAB - 2) for i in range(length - 1)] + [1]
        labels = [-100] * (index % 5) + ids[index % 5 :]
        result.append({"input_ids": ids, "attention_mask": [1] * length, "labels": labels})
    return result


def settings(**changes):
    return {
        "output_dir": "output",
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 1e-2,
        # With the default, Adam blows up the rounding in gradients that are all but zero.
        "adam_epsilon": 1e-4,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        **changes,
    }


def trainer(model, cls=transformers.Trainer, args=None, **more):
    given = _as_named_in(transformers.TrainingArguments, settings(**args or {}))
    if RELEASE < (4, 37):  # It refuses this on a CPU. add_cpu_scaler stands in.
        given.pop("fp16", None)
    more = _as_named_in(transformers.Trainer, {"train_dataset": rows(), **more})
    return cls(model=model, args=transformers.TrainingArguments(**given), **more)


def _as_named_in(cls, arguments):
    known = inspect.signature(cls).parameters
    return {k if k in known else _OLD_NAMES.get(k, k): value for k, value in arguments.items()}


def outcome(trained):
    """Return the losses, the gradient norms and the weights of a finished run."""
    steps = [entry for entry in trained.state.log_history if "loss" in entry]
    keys = ("loss", "grad_norm")  # The norm is logged from transformers 4.38.
    curves = [torch.tensor([step[key] for step in steps if key in step]) for key in keys]
    return *curves, trained.model.state_dict()


def assert_same_run(fixed, unpatched):
    # transformers 4 logs the loss to four decimals.
    torch.testing.assert_close(fixed[0], unpatched[0], rtol=0, atol=1.1e-4)
    torch.testing.assert_close(fixed[1:], unpatched[1:], rtol=1e-4, atol=1e-5)


def statuses(report):
    found = {}
    for finding in report.findings:
        found.setdefault(finding.fix, set()).add(finding.status)
    return found


def warned_of(report):
    """Return the fix, setting and topic of each warning."""
    return {(f.fix, f.setting, f.topic) for f in report.findings if f.status == "warning"}


def add_cpu_scaler(accelerator):
    """A shim: with fp16=True, Accelerate makes a gradient scaler only on an accelerator."""
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    accelerator.native_amp = True
    if RELEASE < (4, 37):
        accelerator.state._mixed_precision = "fp16"
