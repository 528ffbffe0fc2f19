"""Says, as training starts, that an evaluation will run out of memory or will give no metric.

It runs no model and no collator, and reads only data sets that run none of the user's code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import psutil
import torch

from fixkit import Finding, Run
from fixkit.adapting import safety_net, unwrap_model
from fixkit_hf.overrides import unpatched_method

_MAKE_NO_LABELS = (
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorWithPadding",
    "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
)
_BUILT_IN_METRICS = ("loss", "runtime", "samples_per_second", "steps_per_second")
_KNOWN_CODE = ("transformers.", "trl.trainer.sft_trainer")
_CGROUP = Path("/sys/fs/cgroup")
REDUCE_LOGITS = (
    "Pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1), or whatever "
    "compute_metrics needs of them, or set batch_eval_metrics=True."
)


def check(trainer: Any, run: Run, dataset: Any = None, batch: Any = None) -> None:
    """Check the evaluation of ``dataset``, or of the trainer's. ``batch`` is a training batch."""
    dataset = trainer.eval_dataset if dataset is None else dataset
    if dataset is None or isinstance(dataset, str) or not run.config.health.enabled:
        return
    args, batch = trainer.args, batch if isinstance(batch, Mapping) else None
    strategy = getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", "no")
    is_scheduled = bool(run.training) and strategy != "no"
    with safety_net(run.report.add, "health", "the check of the evaluation"):
        if not _is_unchanged(trainer, "evaluate", "evaluation_loop", "prediction_step"):
            return
        found = [_missing_metric(trainer)] if is_scheduled else []
        for data in dataset.values() if isinstance(dataset, dict) else [dataset]:
            found.append(_logits_too_large(trainer, data, batch))
            if is_scheduled or not run.training:
                found.append(no_loss(trainer, data, batch))
        run.report.add(*filter(None, found))


def no_loss(trainer: Any, dataset: Any, batch: Mapping[str, Any] | None) -> Finding | None:
    """The trainer computes a loss, and calls ``compute_metrics``, only if it finds the labels."""
    is_own = unpatched_method(trainer, "prediction_step").__module__.startswith("transformers.")
    if not is_own or getattr(trainer.args, "predict_with_generate", False):
        return None
    wanted, seen = trainer.label_names, "Evaluation gives no loss and calls no compute_metrics:"
    columns, trained = columns_of(dataset), columns_of(trainer.train_dataset)
    present = [name for name in batch or columns or () if "label" in name] or ["labels"]
    name_them = f"Set label_names={present} in the TrainingArguments."
    if not wanted:
        if trainer.can_return_loss or "return_loss" in (batch or columns or ()):
            return None
        model = type(unwrap_model(trainer.model)).__name__
        seen += f" label_names is empty, since the trainer found no labels in {model}.forward."
        return warning("evaluation loss", seen, name_them)
    if batch is not None and columns is not None and set(columns) == set(trained or ()):
        if missing := [name for name in wanted if batch.get(name) is None]:
            seen += f" the batches lack {missing}, and label_names asks for all of {wanted}."
            return warning("evaluation loss", seen, name_them)
        return None
    collator = trainer.data_collator
    kind = collator if hasattr(collator, "__name__") else type(collator)
    if columns and kind.__name__ in _MAKE_NO_LABELS and kind.__module__.startswith("transformers."):
        known = {*columns, *["labels"] * bool({"label", "label_ids"} & {*columns})}
        if missing := [name for name in wanted if name not in known]:
            seen += f" its data set lacks {missing}, and {kind.__name__} makes no labels."
            return warning("evaluation loss", seen, "Prepare it as the training set is prepared.")
    return None


def columns_of(dataset: Any) -> list[str] | None:
    """Return the keys of a data set's samples, if they are known without running its code."""
    if isinstance(dataset, list | tuple):
        return list(dataset[0]) if dataset and isinstance(dataset[0], Mapping) else None
    form = getattr(dataset, "format", None)
    is_plain = isinstance(form, dict) and form.get("type") != "custom"
    return list(dataset.format["columns"]) if is_plain else None


def warning(topic: str, seen: str, done: str) -> Finding:
    """Return a warning of the health check."""
    return Finding("health", "warning", seen, done, "health", topic)


def gib(count: float) -> str:
    """Return a number of bytes as text."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def _missing_metric(trainer: Any) -> Finding | None:
    metric = trainer.args.metric_for_best_model
    if metric is None or trainer.compute_metrics is not None:
        return None
    callbacks, events = trainer.callback_handler.callbacks, ("on_evaluate", "on_log")
    loggers = [trainer.log, *(getattr(each, event) for each in callbacks for event in events)]
    if not all(getattr(each, "__module__", "").startswith("transformers.") for each in loggers):
        return None  # They may add to the metrics.
    sets = trainer.eval_dataset
    prefixes = [f"eval_{name}_" for name in sets] if isinstance(sets, dict) else ["eval_"]
    known = [prefix + name for prefix in prefixes for name in _BUILT_IN_METRICS]
    if metric in known or f"eval_{metric}" in known:
        return None
    seen = f"metric_for_best_model is {metric!r}, which no evaluation will give."
    done = f"Set it to {known[0]!r}, or pass a compute_metrics that returns it."
    return warning("best metric", seen, done)


def _logits_too_large(trainer: Any, data: Any, batch: Mapping[str, Any] | None) -> Finding | None:
    args, model = trainer.args, unwrap_model(trainer.model)
    options = ("prediction_loss_only", "batch_eval_metrics", "predict_with_generate")
    if trainer.compute_metrics is None or trainer.preprocess_logits_for_metrics is not None:
        return None
    if any(getattr(args, name, False) for name in options) or not isinstance(data, Sized):
        return None
    owner: Any = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    # Other code may return less than the LM head's logits, as a classifier on top of it does.
    is_own = type(owner).forward.__module__.startswith(("transformers.", "transformers_modules."))
    if not (is_own and _is_unchanged(trainer, "compute_loss")):
        return None
    if (head := owner.get_output_embeddings()) is None:
        return None
    key = "labels" if getattr(owner.config, "is_encoder_decoder", False) else "input_ids"
    lengths, basis = list(_lengths(data, key)), ""
    if not lengths and batch is not None and isinstance(batch.get(key), torch.Tensor):
        lengths, basis = [batch[key].shape[-1]], " if its samples are like the first batch"
    if not lengths or not (vocabulary := getattr(head, "out_features", 0)):
        return None
    # The trainer pads every batch to the longest as it joins them, unless samples are packed.
    is_padded = getattr(args, "eval_do_concat_batches", True) and "position_ids" not in (
        batch or ()
    )
    length = max(lengths) if is_padded else sum(lengths) // len(lengths)
    itemsize = 4 if trainer.accelerator.native_amp else max(head.weight.element_size(), 2)
    size = len(data) * length * vocabulary * itemsize  # The least: a join may hold them twice.
    for place in [torch.device("cpu"), *([] if args.eval_accumulation_steps else [args.device])]:
        if (free := free_bytes(place)) is not None and size > free:
            seen = (
                f"Evaluation will run out of memory{basis}: it keeps {gib(size)} of logits for "
                f"compute_metrics ({len(data):,} samples x {length:,} tokens x {vocabulary:,}), "
                f"and {place} has {gib(free)} free."
            )
            return warning("evaluation memory", seen, REDUCE_LOGITS)
    return None


def free_bytes(device: torch.device) -> int | None:
    """Return the most that this process could still allocate on ``device``, if that is known."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total - torch.cuda.memory_allocated(device))
    if device.type != "cpu":
        return None
    process, swap = psutil.Process(), psutil.swap_memory().free
    used, limits = process.memory_info(), [psutil.virtual_memory().available + swap]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's own limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((_CGROUP / file).read_text()) + swap - (used.rss - used.shared))
    if psutil.LINUX:
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - taken)
    return max(0, int(min(limits)))


def _lengths(data: Any, key: str) -> Iterator[int]:
    """Yield the lengths of up to 500 samples, spread over the data set."""
    if key in (columns_of(data) or ()):
        data = data.select_columns(key) if hasattr(data, "select_columns") else data  # No images.
        for index in range(0, len(data), 1 + len(data) // 500):
            if isinstance(tokens := data[index].get(key), Sized):
                yield len(tokens)


def _is_unchanged(trainer: Any, *names: str) -> bool:
    methods = (unpatched_method(trainer, name) for name in names)
    return all(getattr(method, "__module__", "").startswith(_KNOWN_CODE) for method in methods)
