"""When the hooks are called on the transformers model inside a Ludwig ``LLM``."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fixkit import Finding, Run, Session
from fixkit_ludwig import adapters, batches, faults, notes
from fixkit_ludwig.rows import Frame, Reader

if TYPE_CHECKING:
    from fixkit_ludwig.training import Step


@dataclass
class State:
    """What fixkit keeps for one ``LLM``.

    Attributes:
        is_trained: Whether the weights that ``init.weights`` would replace are a training's result.
        has_weights: Whether the init fix has run.
        checked: The model for which the tokenizer fix has run. Ludwig replaces it now and then.
        chunked: The model for which the loss fix has run.
        rehearsing: Whether batches are the random ones with which Ludwig tunes the batch size.
        step: The training step that is under way.
        travels: Whether a pickle keeps the fixes, as it must for Ray's workers.
    """

    session: Session
    frame: Frame
    is_trained: bool = False
    has_weights: bool = False
    checked: weakref.ref[Any] | None = None
    chunked: weakref.ref[Any] | None = None
    collate: batches.Collation | None = None
    rehearsing: bool = False
    step: Step | None = None
    travels: bool = False

    def describe(self, llm: Any, **facts: Any) -> Run:
        """Return the ``Run`` of the model inside ``llm``."""
        mixed = getattr(llm.config_obj.trainer, "use_mixed_precision", False)
        mixed = bool(mixed) and torch.cuda.is_available()
        known = {"scaler": mixed, "autocast": torch.float16 if mixed else None}
        return self.session.describe(llm.model, tokenizer=llm.tokenizer, **{**known, **facts})

    def fix_base(self, llm: Any, *, training: bool) -> None:
        """Run init and tokenizer. Before training, that is before an adapter is put on."""
        session = self.session
        if not self.has_weights:
            self._load_weights(llm, training)
        if self.checked is None or self.checked() is not llm.model:
            if session.config.tokenizer.enabled:
                self._free_ordinary_pad(llm.tokenizer)
            session.fix(self.describe(llm, training=training), "tokenizer")
            llm.generation.pad_token_id = llm.tokenizer.pad_token_id
            self.checked = weakref.ref(llm.model)

    def fix_all(self, llm: Any, *, collates: bool) -> None:
        """Run what has not run yet, before the model is called."""
        self.fix_base(llm, training=False)
        if collates and self.collate is None:
            self.collate = batches.make_collation(
                self.session, self.describe(llm, training=llm.training)
            )
        if self.chunked is None or self.chunked() is not llm.model:
            self.session.fix(self.describe(llm), "loss")
            self.chunked = weakref.ref(llm.model)

    def start_over(self) -> None:
        """Have every hook called again, since the config may have changed."""
        self.has_weights = False
        self.checked = self.chunked = self.collate = None

    def reader(self, llm: Any) -> Reader:
        """Return the reader of the stored rows."""
        return Reader(llm.tokenizer, self.frame, self.session.config, self.say)

    def say(self, finding: Finding) -> None:
        """Report a finding about the user's data."""
        if not self.rehearsing and finding not in faults.cured():
            self.session.report.add(finding)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "checked": None, "chunked": None, "collate": None, "step": None}

    def _load_weights(self, llm: Any, training: bool) -> None:
        session, settings = self.session, self.session.config.init
        is_named = settings.enabled and settings.weights is not None
        if is_named and (self.is_trained or adapters.are_merged(llm.model)):
            seen = "The model has the weights that Ludwig trained, so init.weights is not read."
            session.report.add(Finding("init", "not_needed", seen, setting="init.weights"))
        else:
            # Not False: an adapter's base needs its weights in prediction too.
            session.fix(self.describe(llm, training=training or None), "init")
        if is_named and training and adapters.are_configured(llm.config_obj):
            seen = "Ludwig will load the saved adapter onto base_model, also if it is merged."
            done = "Give the same init.weights whenever you load this model."
            session.report.add(Finding("init", "warning", seen, done, "init.weights"))
        self.has_weights = True

    def _free_ordinary_pad(self, tokenizer: Any) -> None:
        """Ludwig 0.10 falls back on id 0. As the model's pad id it would freeze a word's row."""
        pad = tokenizer.pad_token_id
        may_fill = self.session.config.tokenizer.fill_special_tokens
        if may_fill and pad == 0 and pad not in tokenizer.added_tokens_decoder:
            tokenizer.pad_token = None
            self.session.report.add(notes.WORD_AS_PAD)
