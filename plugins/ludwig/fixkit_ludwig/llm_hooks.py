"""The event handlers for Ludwig's ``LLM``, the module through which every batch passes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from ludwig.accounting.used_tokens import get_used_tokens_for_llm
from torch import Tensor

from fixkit import FixkitError, Session
from fixkit.adapting import safety_net
from fixkit_ludwig import (
    checkpoints,
    findings,
    fixed_upstream,
    generation,
    loading,
    metrics,
    modes,
    peft_adapters,
    private_api,
)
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
        checkpoints.plan(self)
        state.is_trained = state.is_trained or not peft_adapters.are_configured(self.config_obj)
        state.tuning_batch_size = True

    def initialize_adapter(self) -> None:
        state = self._fixkit
        if not state.init_done:  # A pretrained adapter, for prediction alone.
            state.fix_base_model(self, training=False)
        trains = self.config_obj.trainer.type != "none"
        session = state.session
        if not (trains and session.config.init.enabled and peft_adapters.is_peft_model(self.model)):
            super().initialize_adapter()
        elif private_api.keeps_adapter(self):
            super().initialize_adapter()
            if not any(parameter.requires_grad for parameter in self.model.parameters()):
                _unfreeze_kept_adapter(self)
        elif peft_adapters.are_merged(self.model):
            session.report.add(findings.MERGED_ADAPTER)
            super().initialize_adapter()
        else:
            session.report.add(state.gate.decide(findings.SECOND_ADAPTER))
            if state.gate.is_open:
                peft_adapters.unfreeze(self.model)
            else:
                super().initialize_adapter()

    def to_device(self, device: Any) -> Any:
        before, session = self.model, self._fixkit.session
        result = super().to_device(device)
        settings, policy = session.config.init, session.report.policy
        loaded = settings.enabled and settings.weights is not None
        loaded = loaded and policy.allows("changed_result")
        if loaded and self.model is not before and self.config_obj.adapter:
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
        state, eos_ids = self._fixkit, None
        if self.config_obj.trainer.type != "none":
            state.fix_base_model(self, training=False)
            settings = state.session.config.tokenizer
            if settings.enabled and settings.align_ids:
                eos_ids = generation.eos_ids_to_lose(self)
            if eos_ids is not None and state.gate.is_open:
                self.generation.eos_token_id = eos_ids
        super().save(save_path)
        state.save_record(save_path)
        checkpoints.saved(self, save_path)
        if eos_ids is not None and self.model.generation_config is self.generation:
            state.session.report.add(state.gate.decide(findings.EOS_IDS_LOST))

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._fixkit.session
        orphans = loading.orphaned_scales(self, state_dict) if session.config.init.enabled else ()
        if orphans and modes.may(session, findings.ORPHANED_SCALES):
            state_dict = {key: value for key, value in state_dict.items() if key not in orphans}
        result = super().load_state_dict(state_dict, *args, **kwargs)
        checkpoints.restored(self, state_dict)
        return result

    def forward(self, inputs: Any, mask: Tensor | None = None) -> Any:
        if self.output_feature_type != "text":  # Such a model only generates.
            return super().forward(inputs, mask)
        self._fixkit.generated = False
        _warn_of_batch(self, inputs)
        if self._fixkit.observes:
            return super().forward(inputs, mask)
        batch = _batch(self, inputs)
        labels = batch.pop("labels")
        self.model_inputs, self.attention_masks = batch["input_ids"], batch.get("attention_mask")
        return _outputs(self, self.model(**batch)["logits"], labels)

    def generate(self, inputs: Any, mask: Tensor | None = None) -> Any:
        state = self._fixkit
        state.tuning_batch_size, state.generated = False, True
        state.fix_model(self)
        reader = state.whole_reader(self)
        if state.gate.is_open:
            return generation.generate(self, reader, inputs, mask)
        with safety_net(state.session.report.add, "collate", "the check of the prompts"):
            generation.read_prompts(self, reader, inputs)
        outputs = super().generate(inputs, mask)
        with safety_net(state.session.report.add, "collate", "the check of the responses"):
            generation.check_padding(self, reader, outputs)
        return outputs

    def train_loss(self, targets: Any, predictions: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._fixkit.step
        if "labels" not in predictions:
            loss, parts = super().train_loss(targets, predictions, *args, **kwargs)
            return loss if step is None else step.before_backward(loss), parts
        view = unpatched_view(self, **private_api.known_labels(_name(self), predictions["labels"]))
        loss, parts = view.train_loss(targets, predictions, *args, **kwargs)
        if step is not None:
            if "scores" in predictions or not step.updates_metrics:
                # Deferred logits that outlive the optimizer step force a copy of the head's weight.
                del predictions["logits"]
                predictions.pop("probabilities", None)
            loss = step.before_backward(loss)
        return loss, parts

    def update_metrics(self, targets: Any, predictions: Any) -> None:
        state, name = self._fixkit, _name(self)
        outputs = predictions[name]
        if "scores" in outputs:
            metrics.update(self, self.output_features.get(name), outputs)
            return
        is_response = state.generated and self.output_feature_type == "text"
        if "labels" in outputs:
            targets = {name: outputs["labels"]}
        elif is_response and state.session.config.collate.enabled:
            state.notify(findings.MISALIGNED_LABELS)
            if state.gate.is_open:
                reader, width = state.reader(self), outputs["predictions"].shape[1]
                targets = {name: generation.aligned_labels(reader, targets[name], width)}
        super().update_metrics(targets, predictions)

    def update_metrics_finetune_llm(self, targets: Any, predictions: Any) -> None:
        if self._fixkit.observes:
            super().update_metrics_finetune_llm(targets, predictions)
        else:
            self.update_metrics(targets, predictions)


def install(llm: Any, session: Session, *, is_trained: bool = False) -> LLMState:
    """Put ``LLMHooks`` on ``llm``, unless it has them. No hook is called yet."""
    if not isinstance(llm, LLMHooks):
        added_ids = AddedIds.of(llm.tokenizer, session.report.add)
        fails = fixed_upstream.fails_on(llm.tokenizer)
        LLMHooks.put_with_state(llm, LLMState(session, added_ids, fails, is_trained))
    state: LLMState = llm._fixkit
    state.session = session
    return state


def _unfreeze_kept_adapter(llm: Any) -> None:
    state: LLMState = llm._fixkit
    if not peft_adapters.are_merged(llm.model):
        if modes.may(state.session, findings.FROZEN_ADAPTER):
            peft_adapters.unfreeze(llm.model)
    elif not state.observes:
        raise FixkitError(
            "This model's adapter is merged, so Ludwig has nothing to train. "
            + findings.MERGED_ADAPTER.done
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _warn_of_batch(llm: Any, inputs: Any) -> None:
    """Where the model gets Ludwig's own tokens, report how whole samples would differ."""
    state: LLMState = llm._fixkit
    if state.gate.is_open:
        return
    collation = state.collation(llm)
    prompts, targets = private_api.unpack(llm, inputs)
    with safety_net(state.session.report.add, "collate", "the check of the samples"):
        if targets is not None:
            limit = llm.global_max_sequence_length
            collation.samples(state.whole_reader(llm), prompts, targets, limit)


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
    # A trainer with a fused loss of its own has the model return hidden states.
    is_fused = logits.shape[-1] != getattr(llm.model.config, "vocab_size", logits.shape[-1])
    if is_fused or not settings.enabled or not metrics.can_chunk(feature):
        outputs = dict(feature.predictions({f"{name}::logits": logits}, name))
    elif step is None or step.updates_metrics:
        outputs["predictions"], outputs["scores"] = metrics.scores(
            logits, labels, settings.chunk_tokens, every_token=step is None
        )
        if step is None:
            outputs["probabilities"] = logits.softmax(-1)  # Deferred: computed only if read.
    if state.reader(llm).fix_collate and llm.attention_masks is not None:
        used = int(llm.attention_masks.sum())
    else:
        used = get_used_tokens_for_llm(llm.model_inputs, llm.tokenizer)
    return {**outputs, "labels": labels, "used_tokens": used}


def _name(llm: Any) -> str:
    return str(llm.config_obj.output_features[0].name)
