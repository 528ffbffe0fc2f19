"""The event handlers for Ludwig's ``LLM``, the module through which every batch passes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from ludwig.accounting.used_tokens import get_used_tokens_for_llm
from torch import Tensor

from fixkit import FixkitError, Session
from fixkit_ludwig import findings, generation, loading, metrics, peft_adapters, private_api
from fixkit_ludwig.collate import Batch
from fixkit_ludwig.patching import Overrides, unpatched_view
from fixkit_ludwig.state import LLMState
from fixkit_ludwig.token_ids import IGNORE_INDEX, LEADING_PAD, AddedIds

if TYPE_CHECKING:
    from ludwig.models.llm import LLM
else:
    LLM = object


class LLMHooks(Overrides, LLM):  # type: ignore[misc]
    """A mixin for one ``LLM``. Each method overrides Ludwig's."""

    _fixkit: LLMState

    def prepare_for_training(self) -> None:
        state = self._fixkit
        state.fix_base_model(self, training=True)
        super().prepare_for_training()
        state.fix_for_training(self)
        state.is_trained = state.is_trained or not peft_adapters.are_configured(self.config_obj)
        state.tuning_batch_size = True

    def initialize_adapter(self) -> None:
        state = self._fixkit
        if not state.init_done:  # A pretrained adapter, for prediction alone.
            state.fix_base_model(self, training=False)
        trains = self.config_obj.trainer.type != "none"
        if trains and state.session.config.init.enabled and peft_adapters.is_peft_model(self.model):
            peft_adapters.unfreeze(self.model)
            if not private_api.keeps_adapter(self):
                state.session.report.add(findings.SECOND_ADAPTER)
        else:
            super().initialize_adapter()

    def to_device(self, device: Any) -> Any:
        before, settings = self.model, self._fixkit.session.config.init
        result = super().to_device(device)
        has_source = settings.enabled and settings.weights is not None
        if has_source and self.model is not before and self.config_obj.adapter:
            raise FixkitError(
                "To spread an adapter's model over several GPUs, Ludwig reads base_model again, "
                "which drops init.weights. Name those weights as base_model, or show Ludwig one "
                "GPU with CUDA_VISIBLE_DEVICES."
            )
        return result

    def load(self, save_path: str) -> None:
        state = self._fixkit
        has_adapter = any(Path(save_path, "model_weights").rglob("adapter_config.json"))
        if has_adapter or self.config_obj.trainer.type == "none":
            state.fix_base_model(self, training=False)
        else:
            state.is_trained = True
        super().load(save_path)

    def save(self, save_path: str) -> None:
        state, copied = self._fixkit, False
        if self.config_obj.trainer.type != "none":
            state.fix_base_model(self, training=False)
            settings = state.session.config.tokenizer
            copied = settings.enabled and settings.align_ids and generation.copy_eos_ids(self)
        super().save(save_path)
        if copied and self.model.generation_config is self.generation:
            state.session.report.add(findings.EOS_IDS_LOST)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._fixkit.session
        if session.config.init.enabled and (orphans := loading.orphaned_scales(self, state_dict)):
            session.report.add(findings.ORPHANED_SCALES)
            state_dict = {key: value for key, value in state_dict.items() if key not in orphans}
        return super().load_state_dict(state_dict, *args, **kwargs)

    def forward(self, inputs: Any, mask: Tensor | None = None) -> Any:
        if self.output_feature_type != "text":  # Such a model only generates.
            return super().forward(inputs, mask)
        batch = _batch(self, inputs)
        labels = batch.pop("labels")
        self.model_inputs, self.attention_masks = batch["input_ids"], batch.get("attention_mask")
        return _outputs(self, self.model(**batch)["logits"], labels)

    def generate(self, inputs: Any, mask: Tensor | None = None) -> Any:
        state = self._fixkit
        state.tuning_batch_size = False
        state.fix_model(self)
        return generation.generate(self, state.reader(self), inputs, mask)

    def train_loss(self, targets: Any, predictions: Any, *args: Any, **kwargs: Any) -> Any:
        if "labels" not in predictions:
            return super().train_loss(targets, predictions, *args, **kwargs)
        view = unpatched_view(self, **private_api.known_labels(_name(self), predictions["labels"]))
        loss, parts = view.train_loss(targets, predictions, *args, **kwargs)
        if (step := self._fixkit.step) is not None:
            if "scores" in predictions or not step.updates_metrics:
                # Deferred logits that outlive the optimizer step force a copy of the head's weight.
                del predictions["logits"]
                predictions.pop("probabilities", None)
            loss = step.before_backward(loss)
        return loss, parts

    def update_metrics(self, targets: Any, predictions: Any) -> None:
        name, reader = _name(self), self._fixkit.reader(self)
        outputs = predictions[name]
        if "scores" in outputs:
            metrics.update(self, self.output_features.get(name), outputs)
            return
        if "labels" in outputs:
            targets = {name: outputs["labels"]}
        elif self.output_feature_type == "text" and reader.config.collate.enabled:
            width = outputs["predictions"].shape[1]
            targets = {name: generation.aligned_labels(reader, targets[name], width)}
        super().update_metrics(targets, predictions)

    def update_metrics_finetune_llm(self, targets: Any, predictions: Any) -> None:
        self.update_metrics(targets, predictions)


def install(llm: Any, session: Session, *, is_trained: bool = False) -> LLMState:
    """Put ``LLMHooks`` on ``llm``, unless it has them. No hook is called yet."""
    if not isinstance(llm, LLMHooks):
        LLMHooks.put_with_state(llm, LLMState(session, AddedIds.of(llm.tokenizer), is_trained))
    state: LLMState = llm._fixkit
    state.session = session
    return state


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _batch(llm: Any, inputs: Any) -> Batch:
    state: LLMState = llm._fixkit
    collate, reader = state.collation(llm), state.reader(llm)
    prompts, targets = private_api.unpack(llm, inputs)
    if targets is None:
        raise FixkitError("A Ludwig LLM takes (inputs, targets). With no targets, call generate.")
    batch = collate(reader, prompts, targets, llm.global_max_sequence_length)
    if not llm.training:  # Evaluation goes on to decode the stored ids, as examples.
        for stored in inputs:
            for name, ids in stored.items():
                stored[name] = torch.where(ids.long() == LEADING_PAD, reader.added_ids.pad, ids)
    return batch


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outputs(llm: Any, logits: Tensor, labels: Tensor) -> dict[str, Any]:
    """Return what Ludwig's ``forward`` does, and the labels. Skip what a step will not read."""
    state: LLMState = llm._fixkit
    step, settings, name = state.step, state.session.config.loss, _name(llm)
    feature = llm.output_features.get(name)
    logits = logits.float()
    # Prompt tuning puts virtual tokens first.
    labels = F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=IGNORE_INDEX)
    labels = labels.to(logits.device)
    outputs: dict[str, Any] = {"logits": logits}
    if not settings.enabled or not metrics.can_chunk(feature):
        outputs = dict(feature.predictions({f"{name}::logits": logits}, name))
    elif step is None or step.updates_metrics:
        outputs["predictions"], outputs["scores"] = metrics.scores(
            logits, labels, settings.chunk_tokens, every_token=step is None
        )
        if step is None:
            outputs["probabilities"] = logits.softmax(-1)  # Deferred: computed only if read.
    if state.session.config.collate.enabled and llm.attention_masks is not None:
        used = int(llm.attention_masks.sum())
    else:
        used = get_used_tokens_for_llm(llm.model_inputs, llm.tokenizer)
    return {**outputs, "labels": labels, "used_tokens": used}


def _name(llm: Any) -> str:
    return str(llm.config_obj.output_features[0].name)
