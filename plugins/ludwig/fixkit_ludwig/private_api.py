"""Every name of Ludwig that the plugin touches and that is not in Ludwig's public API."""

from __future__ import annotations

import functools
import importlib
from typing import Any

_MEMBERS = {
    "ludwig.models.llm": (
        "LLM._unpack_inputs",
        "LLM._update_target_tensor_for_finetuning",
        "LLM.forward",
        "LLM.generate",
        "LLM.initialize_adapter",
        "LLM.load",
        "LLM.prepare_for_training",
        "LLM.save",
        "LLM.to_device",
        "LLM.train_loss",
        "LLM.update_metrics",
        "LLM.update_metrics_finetune_llm",
    ),
    "ludwig.utils.llm_utils": ("generate_merged_ids", "get_context_len", "remove_left_padding"),
    "ludwig.utils.data_utils": ("get_sanitized_feature_name", "load_json", "save_json"),
    "ludwig.data.preprocessing": ("format_input_with_prompt",),
    "ludwig.utils.fs_utils": ("delete", "path_exists"),
    "ludwig.utils.tokenizers": ("HFTokenizer",),
    "ludwig.accounting.used_tokens": ("get_used_tokens_for_llm",),
    "ludwig.features.text_feature": ("TextFeatureMixin.add_feature_data",),
    "ludwig.data.cache.manager": ("DatasetCache",),
    "ludwig.data.cache.types": ("wrap",),
    "ludwig.utils.strings_utils": ("UNKNOWN_SYMBOL",),
    "ludwig.config_validation.validation": ("get_schema",),
    "ludwig.schema.model_types.base": ("check_schema",),
    "ludwig.trainers.trainer": ("Trainer._train_loop", "Trainer.train_step"),
    "ludwig.distributed.base": ("DistributedStrategy.wait_optimizer_synced",),
    "ludwig.modules.metric_registry": ("get_metric_tensor_input",),
    "ludwig.modules.metric_modules": (
        "NextTokenPerplexityMetric.get_current_value",
        "NextTokenSoftmaxCrossEntropyMetric.get_current_value",
        "PerplexityMetric",
    ),
}

TRAIN_EPOCH = "_train_loop"
"""The trainer's method that runs one epoch. It is given the batcher and the progress first."""

ONLINE_TRAINER = "_online_trainer"
"""The attribute of a ``LudwigModel`` that holds the trainer of ``train_online``."""


def missing(model: Any = None) -> list[str]:
    """Return the names that this Ludwig lacks, with those of a ``LudwigModel`` if one is given."""
    attributes = ("_user_config", ONLINE_TRAINER, "backend.cache.get_dataset_cache")
    absent = [f"LudwigModel.{n}" for n in attributes if model is not None and not _has(model, n)]
    for module, names in _MEMBERS.items():
        try:
            found = importlib.import_module(module)
        except ImportError:
            found = None
        absent += [f"{module}.{name}" for name in names if not _has(found, name)]
    return absent


def _has(owner: object, dotted: str) -> bool:
    try:
        functools.reduce(getattr, dotted.split("."), owner)
    except AttributeError:
        return False
    return True


def user_config(model: Any) -> dict[str, Any]:
    """Return a ``LudwigModel``'s config as the user wrote it, with keys that Ludwig drops."""
    return dict(getattr(model, "_user_config", None) or {})


def model_type(model: Any) -> Any:
    """Return a ``LudwigModel``'s model type, or None in a release that has only one."""
    parsed = getattr(getattr(model, "config_obj", None), "model_type", None)
    return parsed or user_config(model).get("model_type")


def llm_schema() -> dict[str, Any]:
    """Return the JSON schema of an LLM's config."""
    validation = importlib.import_module("ludwig.config_validation.validation")
    return dict(validation.get_schema(model_type="llm"))


def keeps_adapter(llm: Any) -> bool:
    """Whether Ludwig itself would keep the adapter that ``llm`` has."""
    return bool(getattr(llm, "_adapter_initialized", False))


def unpack(llm: Any, inputs: Any) -> tuple[Any, Any]:
    """Return Ludwig's stored prompts ``[B, P]``, and the stored targets ``[B, T]`` or None."""
    prompts, targets = llm._unpack_inputs(inputs)
    return prompts, targets


def search_labels(llm: Any, name: str, targets: Any) -> Any:
    """Return the labels that Ludwig finds by searching ``llm.model_inputs`` for ``targets``."""
    predictions = {name: {"predictions": llm.model_inputs}}
    return llm._update_target_tensor_for_finetuning({name: targets}, predictions, name)[name]


def known_labels(name: str, labels: Any) -> dict[str, Any]:
    """Return the attributes with which an ``LLM`` takes ``labels``, and searches for none."""
    return {"_update_target_tensor_for_finetuning": lambda *_: {name: labels}}


def metrics_of(feature: Any) -> dict[str, Any]:
    """Return an output feature's metrics by name."""
    return dict(feature._metric_functions)


def only_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes with which an output feature updates only ``metrics``."""
    return {"_metric_functions": metrics}
