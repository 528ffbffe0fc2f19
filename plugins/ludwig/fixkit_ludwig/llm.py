"""The timetable for Ludwig's ``LLM``, the module through which every batch passes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from ludwig.accounting.used_tokens import get_used_tokens_for_llm
from torch import Tensor

from fixkit import FixkitError, Session
from fixkit_ludwig import adapters, batches, checkpoints, generation, metrics, notes, seams
from fixkit_ludwig.patching import Overrides, stock_view
from fixkit_ludwig.rows import LEADING_PAD, Frame
from fixkit_ludwig.state import State

if TYPE_CHECKING:
    from ludwig.models.llm import LLM as Stock
else:
    Stock = object


class FixedLLM(Overrides, Stock):  # type: ignore[misc]
    """Goes before the class of one ``LLM``."""

    _fixkit: State

    def prepare_for_training(self) -> None:
        state = self._fixkit
        state.fix_base(self, training=True)
        super().prepare_for_training()
        state.session.fix(state.describe(self, training=True), "tokenizer", "precision")
        state.is_trained = state.is_trained or not adapters.are_configured(self.config_obj)
        state.rehearsing = True

    def initialize_adapter(self) -> None:
        state = self._fixkit
        if not state.has_weights:  # A pretrained adapter, for prediction alone.
            state.fix_base(self, training=False)
        trains = self.config_obj.trainer.type != "none"
        if trains and state.session.config.init.enabled and adapters.are_on(self.model):
            adapters.train_further(self.model)
            if not seams.knows_its_adapter(self):
                state.session.report.add(notes.SECOND_ADAPTER)
        else:
            super().initialize_adapter()

    def to_device(self, device: Any) -> Any:
        before, settings = self.model, self._fixkit.session.config.init
        result = super().to_device(device)
        is_named = settings.enabled and settings.weights is not None
        if is_named and self.model is not before and self.config_obj.adapter:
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
            state.fix_base(self, training=False)
        else:
            state.is_trained = True
        super().load(save_path)

    def save(self, save_path: str) -> None:
        state, kept = self._fixkit, False
        if self.config_obj.trainer.type != "none":
            state.fix_base(self, training=False)
            settings = state.session.config.tokenizer
            kept = settings.enabled and settings.align_ids and generation.keep_stops(self)
        super().save(save_path)
        if kept and self.model.generation_config is self.generation:
            state.session.report.add(notes.NO_STOP)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._fixkit.session
        if session.config.init.enabled and (left := checkpoints.orphaned_scales(self, state_dict)):
            session.report.add(notes.ORPHANED_SCALES)
            state_dict = {key: value for key, value in state_dict.items() if key not in left}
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
        state.rehearsing = False
        state.fix_all(self, collates=False)
        return generation.generate(self, state.reader(self), inputs, mask)

    def train_loss(self, targets: Any, predictions: Any, *args: Any, **kwargs: Any) -> Any:
        if "labels" not in predictions:
            return super().train_loss(targets, predictions, *args, **kwargs)
        view = stock_view(self, **seams.known_labels(_name(self), predictions["labels"]))
        loss, parts = view.train_loss(targets, predictions, *args, **kwargs)
        if (step := self._fixkit.step) is not None:
            if "scores" in predictions or not step.measures:
                del predictions["logits"]  # Alive at the update, they would copy the head's weight.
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
            targets = {name: generation.aligned_targets(reader, targets[name], width)}
        super().update_metrics(targets, predictions)

    def update_metrics_finetune_llm(self, targets: Any, predictions: Any) -> None:
        self.update_metrics(targets, predictions)


def attach(llm: Any, session: Session, *, is_trained: bool = False) -> State:
    """Put the timetable on ``llm``, if it is not there. No hook is called yet."""
    if not isinstance(llm, FixedLLM):
        FixedLLM.put_with_state(llm, State(session, Frame.of(llm.tokenizer), is_trained))
    state: State = llm._fixkit
    state.session = session
    return state


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _batch(llm: Any, inputs: Any) -> batches.Batch:
    state: State = llm._fixkit
    state.fix_all(llm, collates=True)
    reader = state.reader(llm)
    prompts, targets = seams.unpack(llm, inputs)
    if targets is None:
        raise FixkitError("A Ludwig LLM takes (inputs, targets). With no targets, call generate.")
    if reader.config.collate.enabled and state.collate is not None:
        limit = llm.global_max_sequence_length
        batch = batches.whole(reader, state.collate, prompts, targets, limit)
    else:
        batch = batches.as_ludwig_does(llm, reader, prompts, targets)
    if not llm.training:  # Evaluation goes on to decode these rows, as examples.
        for stored in inputs:
            for name, rows in stored.items():
                stored[name] = torch.where(rows.long() == LEADING_PAD, reader.frame.pad, rows)
    return batch


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outputs(llm: Any, logits: Tensor, labels: Tensor) -> dict[str, Any]:
    """Return what Ludwig's ``forward`` does, and the labels. A step gets only what it will read."""
    state: State = llm._fixkit
    step, settings, name = state.step, state.session.config.loss, _name(llm)
    feature = llm.output_features.get(name)
    logits = logits.float()
    # An adapter may put tokens of its own first.
    labels = F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=batches.IGNORED)
    labels = labels.to(logits.device)
    outputs: dict[str, Any] = {"logits": logits}
    if not settings.enabled or not metrics.are_known(feature):
        outputs = dict(feature.predictions({f"{name}::logits": logits}, name))
    elif step is None or step.measures:
        outputs["predictions"], outputs["scores"] = metrics.scores(
            logits, labels, settings.chunk_tokens, every_token=step is None
        )
        if step is None:
            outputs["probabilities"] = logits.softmax(-1)  # Deferred, it costs nothing unread.
    if state.session.config.collate.enabled and llm.attention_masks is not None:
        used = int(llm.attention_masks.sum())
    else:
        used = get_used_tokens_for_llm(llm.model_inputs, llm.tokenizer)
    return {**outputs, "labels": labels, "used_tokens": used}


def _name(llm: Any) -> str:
    return str(llm.config_obj.output_features[0].name)
