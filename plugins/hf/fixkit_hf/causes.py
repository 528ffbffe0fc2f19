"""Finds the cause of an error in the ``Trainer`` that it left: its columns, batch and metrics."""

from __future__ import annotations

import difflib
import inspect
import json
import re
from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor
from transformers import Trainer

from fixkit import Finding
from fixkit.adapting import calls_of, leaves, objects_in, unwrap_model
from fixkit_hf import evaluation
from fixkit_hf.evaluation import columns_of, warning
from fixkit_hf.overrides import unpatched_method

_NO_INPUTS = re.compile(
    r"No columns in the dataset match|batch received was empty|out of bounds for size 0"
    r"|You should supply an encoding|specify .*input_ids|missing \d+ required positional"
)
_KEEP = "Set remove_unused_columns=False in the TrainingArguments."
_DROPS = {
    "SFTTrainer": "none has a label token left once it is truncated to",
    "DPOTrainer": "each prompt leaves no room for a completion in",
    "KTOTrainer": "each prompt leaves no room for a completion in",
    "RewardTrainer": "each is longer than",
}


def find(error: BaseException) -> Finding | None:
    """Return the cause of an error that has left a method of a trainer."""
    trainer = next(objects_in(error, Trainer), None)
    if trainer is None or not hasattr(trainer, "label_names"):  # Or its constructor failed.
        return None
    causes = (
        _no_loss,
        _no_samples,
        _removed_columns,
        _text,
        _unexpected_argument,
        _best_metric,
        _kept_predictions,
        _unsaved_log,
    )
    return next(filter(None, (cause(trainer, error) for cause in causes)), None)


def _no_loss(trainer: Any, error: BaseException) -> Finding | None:
    call = next(calls_of(error, "compute_loss"), {})
    inputs, outputs = call.get("inputs"), call.get("outputs")
    if not (isinstance(inputs, Mapping) and isinstance(outputs, Mapping)) or "loss" in outputs:
        return None
    if "loss" not in str(error):
        return None
    model, columns = _model(trainer), _columns(trainer, error)
    name, takes = type(model).__name__, [key for key in _arguments(model) if "label" in key]
    wanted = trainer.label_names or takes
    if hasattr(model, "base_model_prefix") and model.base_model is model and not takes:
        seen = f"{name} has no head: it takes no labels, and computes no loss."
        done = "Load the class for your task, such as AutoModelForCausalLM, and not AutoModel."
    elif not takes or all(key in inputs for key in wanted):
        seen = f"{name}.forward returns {list(outputs)}, and computes no loss."
        done = 'Return one under the key "loss", or override the trainer\'s compute_loss.'
    else:
        missing = [key for key in wanted if key not in inputs]
        seen = (
            f"{name} computes a loss only if it gets {missing}, and the batch has {list(inputs)}."
        )
        if any(key in columns for key in missing):
            done = "The data set has that column, so the collator drops it. Have it returned."
        elif "CausalLM" in name or "LMHead" in name:
            done = "Use DataCollatorForLanguageModeling(tokenizer, mlm=False), which adds labels."
        elif removed := _removed(trainer, error):
            seen += f" The trainer removed the columns {removed}."
            done = f"Rename the one that holds the labels to {missing[0]!r}."
        else:
            done = f"Add {missing} to the data set."
    return warning("no loss", seen, done)


def _no_samples(trainer: Any, error: BaseException) -> Finding | None:
    return empty_training_set(trainer) if "num_samples" in str(error) else None


def empty_training_set(trainer: Any) -> Finding | None:
    """Say why there are no samples. TRL's trainers refuse an empty set, so they have emptied it."""
    data, args = trainer.train_dataset, trainer.args
    if not isinstance(data, Sized) or len(data):
        return None
    bases = {kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}
    kind = next(iter(bases & _DROPS.keys()), None)
    if kind is None or getattr(args, "max_length", None) is None or getattr(args, "packing", False):
        return warning("no samples", "train_dataset is empty.", "Check its filters and its split.")
    seen = f"{kind} dropped every sample: {_DROPS[kind]} max_length={args.max_length} tokens."
    return warning("no samples", seen, "Raise max_length, or set it to None.")


def _removed_columns(trainer: Any, error: BaseException) -> Finding | None:
    if not (removed := _removed(trainer, error)):
        return None
    model = _model(trainer)
    seen = f"The trainer removed the columns {removed}, which {type(model).__name__}.forward"
    seen += " does not name"
    if isinstance(error, KeyError) and (key := next(iter(error.args), None)) in removed:
        return warning("removed columns", f"{seen}, and then {key!r} was read.", _KEEP)
    if not _NO_INPUTS.search(str(error)):
        return None
    columns = _columns(trainer, error)
    if "input_ids" in removed:
        done = f"Name them as its arguments, or keep them. {_KEEP}"
    elif "input_ids" not in columns and "input_ids" in _arguments(model):
        seen += ", and the data set has no input_ids"
        done = f"Tokenize it first. If your collator or transform does that, keep them. {_KEEP}"
    elif len(removed) == len(columns):
        done = f"That left none. Rename them to its arguments, or keep them. {_KEEP}"
    else:
        return None
    return warning("removed columns", f"{seen}.", done)


def _text(trainer: Any, error: BaseException) -> Finding | None:
    """Explain strings that reach a collator, which makes a tensor of every field."""
    if not re.search(r"'str'|Unable to create tensor", str(error)):
        return None
    given = (call.get("features", call.get("examples")) for call in calls_of(error))
    sample = next((each[0] for each in given if isinstance(each, list) and each), None)
    if not isinstance(sample, Mapping):
        return None
    texts = [name for name, value in sample.items() if isinstance(next(leaves(value), None), str)]
    if labels := [name for name in texts if name in ("label", "labels")]:
        seen = f"The column {labels[0]!r} holds text, and the model takes numbers."
        done = "Map classes to their indices, as class_encode_column does, and tokenize answers."
        return warning("text columns", seen, done)
    if texts and "input_ids" in sample and not trainer.args.remove_unused_columns:
        seen = f"remove_unused_columns is off, so the collator got the text columns {texts}."
        return warning("text columns", seen, "Remove them from the data set.")
    return None


def _unexpected_argument(trainer: Any, error: BaseException) -> Finding | None:
    match = re.search(r"(\w+)\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if not isinstance(error, TypeError) or match is None:
        return None
    function, key = match.groups()
    if function == "compute_loss":
        if key in inspect.signature(unpatched_method(trainer, function)).parameters:
            return None
        seen = f"This release of transformers passes {key} to compute_loss, and yours lacks it."
        return warning("argument", seen, f"Add {key}=None to its arguments.")
    model, batch = _model(trainer), next(calls_of(error, "compute_loss"), {}).get("inputs", ())
    name = type(model).__name__
    if function != "forward" or not batch or {key, "kwargs"} & {*_arguments(model)}:
        return None
    if key in batch:
        seen = f"The batch has {key!r}, and {name}.forward takes {_arguments(model)}."
        done = "Drop or rename that key in the data set or the collator."
        return warning("argument", seen, done)
    if task := getattr(getattr(trainer.model, "active_peft_config", None), "task_type", None):
        task = getattr(task, "value", task)
        seen = f"PEFT passes {key!r} for task_type={task!r}, and {name}.forward does not take it."
        return warning("argument", seen, "Set the task_type that matches the model, or none.")
    return None


def _best_metric(trainer: Any, error: BaseException) -> Finding | None:
    if not isinstance(error, KeyError):
        return None
    call = next((call for call in calls_of(error) if "metric_to_check" in call), {})
    metric, metrics = call.get("metric_to_check", ""), call.get("metrics")
    if not isinstance(metrics, Mapping) or metric in metrics:
        return None
    seen = f"metric_for_best_model asks for {metric!r}."
    if not any(name.endswith("_loss") for name in metrics):
        sets = trainer.eval_dataset
        data = next(iter(sets.values())) if isinstance(sets, dict) else sets
        return evaluation.no_loss(trainer, data, None)
    ending = metric.removeprefix("eval")
    similar = [name for name in metrics if name.endswith(ending)]
    if similar := similar or difflib.get_close_matches(metric, list(metrics), cutoff=0.8):
        seen += f" The evaluation calls it {similar[0]!r}."
        return warning("best metric", seen, "Set it to that name.")
    if trainer.compute_metrics is None:
        seen += " The trainer has no compute_metrics, so it measures only the loss."
        return warning("best metric", seen, "Pass one that returns it, or choose the loss.")
    seen += " compute_metrics does not return it."
    return warning("best metric", seen, f"Return it, or choose one of {list(metrics)}.")


def _kept_predictions(trainer: Any, error: BaseException) -> Finding | None:
    """Explain an error over what the evaluation loop has gathered."""
    loop = next(calls_of(error, "evaluation_loop"), {})
    kept, text = loop.get("all_preds"), str(error)
    if isinstance(kept, tuple) and re.search(r"'tuple'|inhomogeneous|tuple indices", text):
        seen = f"compute_metrics got a tuple of {len(kept)} predictions, one for each output."
        done = "Take predictions[0], or pick the logits in preprocess_logits_for_metrics."
        return warning("predictions", seen, done)
    if not (isinstance(error, MemoryError) or re.search(r"out of memory|allocate memory", text)):
        return None
    # transformers keeps them in a container, and before 4.40 in two variables.
    held = [getattr(kept, "tensors", kept), getattr(kept, "arrays", None), loop.get("preds_host")]
    size = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(held))
    last = sum(leaf.nbytes for leaf in leaves(loop.get("logits")) if isinstance(leaf, Tensor))
    is_joining = any(calls_of(error, "nested_concat", "nested_numpify"))
    is_reduced = trainer.preprocess_logits_for_metrics is not None
    if is_reduced or size < 2**24 or not (is_joining or size > 2 * last):
        return None
    seen = (
        "Evaluation keeps the logits of every batch, for compute_metrics or predict, and they "
        f"had come to {evaluation.gib(size)} when memory ran out."
    )
    return warning("evaluation memory", seen, evaluation.REDUCE_LOGITS)


def _unsaved_log(trainer: Any, error: BaseException) -> Finding | None:
    """Name the logged value that ``trainer_state.json`` cannot hold."""
    if not (isinstance(error, TypeError) and any(calls_of(error, "save_to_json"))):
        return None
    for name, value in (item for entry in trainer.state.log_history for item in entry.items()):
        try:
            json.dumps(value, sort_keys=True)
        except TypeError:
            seen = (
                f"The trainer saves its logs as JSON, which cannot hold the {type(value).__name__} "
                f"that was logged as {name!r}."
            )
            done = (
                "Return only Python's numbers and lists from compute_metrics, and pass only those "
                "to trainer.log: call .item() or .tolist()."
            )
            return warning("logged value", seen, done)
    return None


def _model(trainer: Any) -> Any:
    """Return the model whose ``forward`` reads the batch."""
    model: Any = unwrap_model(trainer.model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _arguments(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _columns(trainer: Any, error: BaseException) -> list[str]:
    """Return the columns of the data set that was being read, before any was removed."""
    data = trainer.train_dataset
    for call in calls_of(error, "evaluate", "predict"):
        given = call.get("test_dataset", call.get("eval_dataset"))
        data = trainer.eval_dataset if given is None else given
        break
    stored = getattr(data, "column_names", None)
    return stored if isinstance(stored, list) else columns_of(data) or []


def _removed(trainer: Any, error: BaseException) -> list[str]:
    kept = getattr(trainer, "_signature_columns", None)
    if not (trainer.args.remove_unused_columns and kept):
        return []
    return [name for name in _columns(trainer, error) if name not in kept]
