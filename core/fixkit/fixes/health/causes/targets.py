"""Labels that do not suit the loss function: their shape, dtype, range or device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.common.text import dtype_name
from fixkit.common.tracebacks import calls_of
from fixkit.fixes.health.findings import warning
from fixkit.report.finding import Finding

_OF_CLASSES = ("cross_entropy", "nll_loss")
_OF_FLOATS = ("binary_cross_entropy_with_logits", "binary_cross_entropy", "mse_loss")
_MULTI_LABEL = 'problem_type="multi_label_classification"'


def label_shape(error: BaseException) -> Finding | None:
    """Explain a loss that got another number of labels than of predictions."""
    module, inputs = _call_with_labels(error)
    labels, ids = inputs.get("labels"), inputs.get("input_ids")
    for logits, target, _ in _losses(error, _OF_CLASSES):
        if logits.ndim != 2 or len(logits) == len(target) or labels is None:
            continue
        name, shape = type(module).__name__, tuple(labels.shape)
        if len(logits) == len(labels) and labels.ndim == 2:
            seen = f"{name} predicts one class for each sample, and the labels have shape {shape}"
            if isinstance(ids, Tensor) and ids.shape == labels.shape:
                done = (
                    "For a label on each token, load a ForTokenClassification or ForCausalLM "
                    "model. To classify samples, give each one number, and no collator for "
                    "language modelling."
                )
                return warning("label shape", f"{seen}: one for each token.", done)
            if shape[1] == logits.shape[1]:
                done = f"Give each sample its class index, or use floats and {_MULTI_LABEL}."
                return warning("label shape", f"{seen}: one for each class.", done)
        elif labels.numel() == len(labels) and isinstance(ids, Tensor) and ids.ndim == 2:
            seen = f"{name} predicts a label for each token, and the batch has one for each sample."
            done = (
                "To classify samples, load a ForSequenceClassification model. Otherwise give "
                "labels as long as input_ids."
            )
            return warning("label shape", seen, done)
    for logits, target, _ in _losses(error, _OF_FLOATS[:2]):
        if logits.ndim != 2 or logits.shape == target.shape or len(logits) != len(target):
            continue
        seen = f"A multi-label loss over {logits.shape[1]} classes got labels of shape "
        seen += f"{tuple(target.shape)} and dtype {dtype_name(target.dtype)}."
        if target.ndim == 2 and target.shape[1] > 1:
            done = f"Give the model {target.shape[1]} outputs (num_labels)."
        elif logits.shape[1] == 1:
            done = "Squeeze the last dimension of the logits."
        elif hasattr(getattr(module, "config", None), "problem_type"):
            done = (
                "transformers chooses that loss for labels that are not integers. For one class a "
                "sample, make them int64 and leave problem_type unset. To regress, set "
                "num_labels=1."
            )
        else:
            done = "For one class a sample, use cross_entropy with int64 labels."
        return warning("label shape", seen, done)
    return None


def label_dtype(error: BaseException) -> Finding | None:
    """Explain class indices that are not int64, and other targets that are not floats."""
    if not any(word in str(error) for word in ("Long", "Int", "dtype", "scalar type")):
        return None
    for logits, target, _ in _losses(error, _OF_CLASSES):
        if target.ndim < logits.ndim and target.dtype not in (torch.int64, torch.uint8):
            seen = f"The labels are {dtype_name(target.dtype)}, and the loss takes class indices."
            return warning("label dtype", seen, "Make them int64, as with labels.long().")
        if target.shape == logits.shape and not target.is_floating_point():
            seen = "The labels are integers, with one for each class."
            return warning("label dtype", seen, "Give class indices, or make the labels floats.")
    for _, target, _ in _losses(error, _OF_FLOATS):
        if not target.is_floating_point():
            seen = f"The labels are {dtype_name(target.dtype)}, and this loss takes floats."
            return warning("label dtype", seen, "Make them floats, as with labels.float().")
    return None


def regression_on_integers(error: BaseException, model: nn.Module) -> Finding | None:
    """Explain ``mse_loss`` on integer labels, which fails only in the backward pass."""
    if "Found dtype" not in str(error) or _config(model, "problem_type") != "regression":
        return None
    batches = (v for call in calls_of(error) for v in call.values() if isinstance(v, Mapping))
    for labels in (batch.get("labels") for batch in batches):
        if isinstance(labels, Tensor) and not labels.is_floating_point():
            seen = f"The model regresses (num_labels={_config(model, 'num_labels')}), and the "
            seen += f"labels are {dtype_name(labels.dtype)}."
            done = "To classify, set num_labels to the number of classes. To regress, use floats."
            return warning("label dtype", seen, done)
    return None


def label_range(error: BaseException, model: nn.Module, datasets: Iterable[Any]) -> Finding | None:
    """Explain a class label that the head has no output for.

    A GPU reports that late, and its tensors can then no longer be read. The data sets still can.
    """
    values: set[int] = set()
    if "device-side assert" in str(error):
        is_classifier = any("Classification" in type(m).__name__ for m in model.modules())
        is_single = _config(model, "problem_type") in (None, "single_label_classification")
        classes, ignored = _config(model, "num_labels") if is_classifier and is_single else 0, -100
    elif "out of bounds" in str(error) and (loss := next(_losses(error, _OF_CLASSES), None)):
        logits, target, call = loss
        classes, ignored = logits.shape[min(1, logits.ndim - 1)], call.get("ignore_index", -100)
        values.update(target.unique().tolist())
        if all(0 <= value < classes or value == ignored for value in values):
            return None
    else:
        return None
    if not classes or classes == 1 or classes == _config(model, "vocab_size"):
        return None  # The collate fix explains token ids.
    values = {*values, *_stored_labels(datasets)} - {ignored}
    if not values or 0 <= min(values) <= max(values) < classes:
        return None
    low, high = min(values), max(values)
    span = f"run from {low} to {high}" if low < high else f"include {high}"
    seen = f"The labels {span}, and the model has {classes} classes"
    if low > 0 and high - low == classes - 1:
        done = f"Subtract {low} from each label."
    elif low < 0:
        done = f"Number the classes from 0, and give {ignored} where there is no label."
    else:
        done = f"Give the model at least {high + 1} outputs (num_labels)."
    return warning("label range", f"{seen}, 0 to {classes - 1}.", done)


def label_device(error: BaseException) -> Finding | None:
    """Explain labels that are not where the logits are."""
    for logits, target, call in _losses(error, _OF_CLASSES + _OF_FLOATS):
        for name, tensor in (("labels", target), ("class weights", call.get("weight"))):
            if isinstance(tensor, Tensor) and tensor.device != logits.device:
                seen = f"The {name} are on {tensor.device}, and the logits on {logits.device}."
                done = f"Move the {name} with .to(logits.device) before the loss."
                return warning("device", seen, done) if "device" in str(error) else None
    return None


def _losses(
    error: BaseException, names: Iterable[str]
) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    """Yield the input, the target and all the arguments of each failed call of these losses."""
    for call in calls_of(error, *names):
        logits, target = call.get("input"), call.get("target")
        if isinstance(logits, Tensor) and isinstance(target, Tensor) and target.ndim:
            yield logits, target, call


def _call_with_labels(error: BaseException) -> tuple[nn.Module | None, dict[str, Any]]:
    """Return the innermost module that was given ``labels``, and its keyword arguments."""
    for call in calls_of(error, "_call_impl", "forward"):
        inputs = {**call, **(call.get("kwargs") or {})}
        if isinstance(inputs.get("labels"), Tensor) and "input_ids" in inputs:
            return call.get("self"), inputs
    return None, {}


def _config(model: nn.Module, name: str) -> Any:
    configs = (vars(module).get("config") for module in model.modules())
    return next((getattr(config, name) for config in configs if hasattr(config, name)), None)


def _stored_labels(datasets: Iterable[Any]) -> Iterator[int]:
    """Yield the labels of the data sets that can be read without running the user's code."""
    for data in (getattr(each, "dataset", each) for each in datasets):
        for name in ("labels", "label"):
            column: Iterable[Any] = ()
            if isinstance(data, list):
                column = (sample.get(name) for sample in data if isinstance(sample, Mapping))
            elif name in getattr(getattr(data, "data", None), "column_names", ()):
                column = data.with_format(None)[name]
            for label in column:
                each = label if isinstance(label, list) else [label]
                yield from (value for value in each if isinstance(value, int))
