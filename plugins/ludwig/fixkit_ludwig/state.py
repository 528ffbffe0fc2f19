"""Calls the hooks on the transformers model inside a Ludwig ``LLM``, and tracks which have run."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from fixkit import Finding, Run, Session, Steps
from fixkit.adapting import mark_token_mean
from fixkit_ludwig import findings, fixed_upstream, peft_adapters
from fixkit_ludwig.collate import Collation, make_collation
from fixkit_ludwig.modes import OWN_PROMPTS, Gate, write_record
from fixkit_ludwig.token_ids import AddedIds, SampleReader


@dataclass
class TrainStep:
    """One call of the trainer's ``train_step``, which is one microbatch.

    Attributes:
        loss_scale: What the trainer multiplies the loss by.
        last: Whether the optimizer steps after it.
        updates_metrics: Whether Ludwig will update its training metrics from this batch.
        loss: The loss as Ludwig computed it, once it has.
    """

    steps: Steps
    loss_scale: float
    last: bool
    updates_metrics: bool
    loss: torch.Tensor | None = None

    def before_backward(self, loss: torch.Tensor) -> Any:
        """Return the loss to backpropagate."""
        self.loss = loss.detach()
        mark_token_mean(loss)  # Ludwig sums over its output features, not over samples.
        return self.steps.before_backward(loss, share=self.loss_scale, last=self.last)


@dataclass
class LLMState:
    """What fixkit keeps for one ``LLM``.

    ``fix_base_model``, ``fix_model`` and ``collation`` each call the one before, so that the hooks
    are first called in their order, whichever of Ludwig's methods comes first.

    Attributes:
        ludwig_fails: Whether Ludwig raises on every sample of the tokenizer, as it loaded that.
        is_trained: Whether the weights are a result of training, which ``init.weights`` must leave.
        init_done: Whether the init hook has run.
        precision_done: Whether the precision hook has run.
        tokenizer_done_for: The model that the tokenizer hook last got. Ludwig can replace it.
        loss_done_for: The model that the loss hook last got.
        tuning_batch_size: Whether the batches are the random ones of Ludwig's batch-size search.
        generated: Whether its last outputs are generated text, and not those of a forward pass.
        step: The training step that is under way.
        keep_in_pickle: Whether a pickle keeps the fixes, as it must for Ray's workers.
        own_prompts: Whether it was last trained on Ludwig's own prompts, by the mode.
        record: What its folder keeps beside Ludwig's files.
    """

    session: Session
    added_ids: AddedIds
    ludwig_fails: bool = False
    is_trained: bool = False
    init_done: bool = False
    precision_done: bool = False
    tokenizer_done_for: weakref.ref[Any] | None = None
    loss_done_for: weakref.ref[Any] | None = None
    tuning_batch_size: bool = False
    generated: bool = False
    step: TrainStep | None = None
    keep_in_pickle: bool = False
    own_prompts: bool = False
    record: dict[str, Any] = field(default_factory=dict)
    _reported: set[Finding] = field(default_factory=set)
    _collation: Collation | None = None

    @property
    def gate(self) -> Gate:
        """What decides on the changes to the tokens."""
        fails = self.ludwig_fails and self.session.config.tokenizer.enabled
        return Gate(self.session.report.policy, fails)

    @property
    def observes(self) -> bool:
        """Whether Ludwig's own methods must run, on its own arguments."""
        return self.session.report.policy.observes

    def fix_base_model(self, llm: Any, *, training: bool) -> None:
        """Call the init and tokenizer hooks. In training, that is before PEFT wraps the model."""
        if not self.init_done:
            self._load_weights(llm, training)
        if not _points_to(self.tokenizer_done_for, llm.model):
            pad = llm.tokenizer.pad_token_id
            self._unset_ordinary_pad(llm.tokenizer)
            self.session.fix(self.describe(llm, training=training), "tokenizer")
            if llm.tokenizer.pad_token_id != pad:
                llm.generation.pad_token_id = llm.tokenizer.pad_token_id
            self.tokenizer_done_for = weakref.ref(llm.model)

    def fix_for_training(self, llm: Any) -> None:
        """Call the hooks that need to know which parameters are trainable."""
        self.session.fix(self.describe(llm, training=True), "tokenizer", "precision")
        self.precision_done = True
        if self.gate.is_open:
            self.record.pop(OWN_PROMPTS, None)
        self.own_prompts = not (self.gate.is_open or self.ludwig_fails)

    def fix_model(self, llm: Any) -> None:
        """Call the hooks that must precede a forward pass and have not run yet."""
        self.fix_base_model(llm, training=False)
        if not self.precision_done:
            self.session.fix(self.describe(llm, training=False), "precision")
            self.precision_done = True
        if not _points_to(self.loss_done_for, llm.model):
            self.session.fix(self.describe(llm), "loss")
            self.loss_done_for = weakref.ref(llm.model)

    def collation(self, llm: Any) -> Collation:
        """Return what builds the batches, after calling the hooks up to the collator's."""
        self.fix_model(llm)
        if self._collation is None:
            run = self.describe(llm, training=llm.training)
            self._collation = make_collation(self.session, run, llm, self.added_ids.pad, self.gate)
        return self._collation

    def reset(self) -> None:
        """Have the hooks called again, since the config may have changed.

        The precision hook needs no reset: it is called whenever training starts.
        """
        self.init_done = False
        self._reported.clear()
        self.tokenizer_done_for = self.loss_done_for = self._collation = None

    def describe(self, llm: Any, **fields: Any) -> Run:
        """Return the ``Run`` of the model inside ``llm``."""
        mixed = getattr(llm.config_obj.trainer, "use_mixed_precision", False)
        mixed = bool(mixed) and torch.cuda.is_available()
        known = {"scaler": mixed, "autocast": torch.float16 if mixed else None}
        fields = {"needs": ["tokenizer.fill_special_tokens"], **fields}  # Ludwig reads the ids.
        return self.session.describe(llm.model, tokenizer=llm.tokenizer, **{**known, **fields})

    def reader(self, llm: Any) -> SampleReader:
        """Return the reader of the token ids that the model gets."""
        if self.gate.is_open:
            return self.whole_reader(llm)
        return SampleReader(llm.tokenizer, self.added_ids, self.notify)

    def whole_reader(self, llm: Any) -> SampleReader:
        """Return the reader of ``mode: fix``. In another mode it finds what to warn of."""
        config = self.session.config
        return SampleReader(
            llm.tokenizer,
            self.added_ids,
            self.notify,
            fix_tokenizer=config.tokenizer.enabled,
            fix_collate=config.collate.enabled,
            single_bos=config.collate.single_bos,
            own_prompts=self.own_prompts and self.gate.is_open,
        )

    def notify(self, finding: Finding) -> None:
        """Report a finding about the user's data, or what the mode makes of it."""
        is_data = not self.tuning_batch_size or finding is findings.NO_BOS
        if is_data and finding not in self._reported:
            self._reported.add(finding)
            if finding not in fixed_upstream.obsolete_findings():
                self.session.report.add(self.gate.decide(finding))

    def save_record(self, folder: str) -> None:
        """Save the mode that the user wrote, and whether prediction needs Ludwig's own prompts."""
        warnings = {f.topic for f in self.session.report.findings if f.status == "warning"}
        if self.own_prompts and warnings & findings.PROMPT_TOPICS:
            self.record[OWN_PROMPTS] = True
        write_record(folder, self.record)

    def __getstate__(self) -> dict[str, Any]:
        dropped = ("tokenizer_done_for", "loss_done_for", "_collation", "step")
        return {**vars(self), **dict.fromkeys(dropped)}

    def _load_weights(self, llm: Any, training: bool) -> None:
        # Not False: an adapter's base model needs its weights in prediction too.
        run = self.describe(llm, training=training or None)
        settings = run.config.init
        has_source = settings.enabled and settings.weights is not None
        keeps_weights = self.is_trained or peft_adapters.are_merged(llm.model)
        if keeps_weights:
            without_source = settings.model_copy(update={"weights": None})
            run.config = run.config.model_copy(update={"init": without_source})
        self.session.fix(run, "init")
        if has_source and keeps_weights:
            run.report.add(findings.KEPT_TRAINED_WEIGHTS)
        loads = has_source and run.policy.allows("changed_result")
        if loads and training and peft_adapters.are_configured(llm.config_obj):
            run.report.add(findings.ADAPTER_NEEDS_WEIGHTS)
        self.init_done = True

    def _unset_ordinary_pad(self, tokenizer: Any) -> None:
        """Ludwig 0.10 falls back on id 0. As ``padding_idx`` it would freeze a word's embedding."""
        settings = self.session.config.tokenizer
        if not (settings.enabled and settings.fill_special_tokens):
            return
        if tokenizer.pad_token_id == 0 and 0 not in tokenizer.added_tokens_decoder:
            self.session.report.add(self.gate.decide(findings.WORD_AS_PAD))
            if self.gate.is_open:
                tokenizer.pad_token = None


def _points_to(reference: weakref.ref[Any] | None, model: object) -> bool:
    return reference is not None and reference() is model
