"""Makes a tokenizer and its model agree, in place."""

import dataclasses
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fixkit.common.modules import is_trainable
from fixkit.errors import FixkitError
from fixkit.faults import no_safety_net
from fixkit.fixes.tokenizer.change import Change, fixed, warning
from fixkit.fixes.tokenizer.embeddings import (
    frozen_untrained,
    resize_embeddings,
    unsupported_reason,
)
from fixkit.fixes.tokenizer.model import TextModel, describe, find_models, ids_in
from fixkit.fixes.tokenizer.model_ids import align_configs, stop_at, unset_config_pad
from fixkit.fixes.tokenizer.special_tokens import (
    dedicated_pad,
    end_of_turn_id,
    fill_eos_bos_unk,
    fill_pad,
    read_template,
    special_ids_in_text,
)
from fixkit.fixes.tokenizer.vocabulary import Tokenizer, Vocabulary, find_tokenizer
from fixkit.report.finding import Finding
from fixkit.report.policy import Policy

UNCOVERED, UNTRAINED = "uncovered tokens", "untrained rows"
GROWN = "grown embeddings"
_AGREE = "The tokenizer and the model agree."
WARNING_TOPICS = frozenset({UNCOVERED, UNTRAINED})

_WOULD = {
    "fill_special_tokens": "set it to an existing token",
    "add_pad_token": "add one",
    "align_ids": "write them to the configs",
    "stop_at_end_of_turn": "make generation stop at it",
    "grow_embeddings": "resize them",
}

# For each tokenizer, the id that this fix made the pad although it also occurs in real text.
reused_pads: weakref.WeakKeyDictionary[Tokenizer, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    """Which changes may be made. The fields are those of the config section."""

    fill_special_tokens: bool
    add_pad_token: bool
    align_ids: bool
    stop_at_end_of_turn: bool
    grow_embeddings: bool


def normalize_tokenizer(
    tokenizer: object,
    model: nn.Module | None = None,
    *,
    optimizers: Sequence[torch.optim.Optimizer] = (),
    fill_special_tokens: bool = True,
    add_pad_token: bool = False,
    align_ids: bool = True,
    stop_at_end_of_turn: bool = True,
    grow_embeddings: bool = True,
) -> list[Finding]:
    """Repair a tokenizer's special tokens, and make the model agree with it, in place.

    Ordinary text keeps its ids, no BOS is invented, and no existing embedding changes.

    Args:
        tokenizer: A transformers tokenizer, or a processor that holds one.
        model: Its model, before DDP or FSDP wraps it.
        optimizers: Optimizers that have already taken a step, whose state must grow too.
        fill_special_tokens: Give a missing or unknown special token an existing one.
        add_pad_token: Add a pad token where padding would share one with EOS, BOS or UNK.
        align_ids: Write the tokenizer's ids to the config and the generation config.
        stop_at_end_of_turn: Make generation stop where the chat template ends a turn.
        grow_embeddings: Resize the embeddings and the LM head for added tokens.

    Returns:
        What was seen and done.

    Raises:
        FixkitError: If ``tokenizer`` is not one, or a token that is certain to be used has no
            embedding and cannot get one. Nothing has then been changed.
    """
    if isinstance(optimizers, torch.optim.Optimizer):
        optimizers = [optimizers]
    options = Options(
        fill_special_tokens, add_pad_token, align_ids, stop_at_end_of_turn, grow_embeddings
    )
    findings = Normalizer(tokenizer, model, options, optimizers=optimizers).run()
    seen = "The special tokens are in order." if model is None else _AGREE
    return findings or [Finding("tokenizer", "not_needed", seen, setting="tokenizer")]


class Normalizer:
    """Makes the changes that were asked for to one tokenizer and its model.

    Args:
        processor: The tokenizer, or a processor that holds it.
        root: The model, under any wrappers.
        options: Which changes may be made.
        optimizers: The optimizers that already exist.
        wrapped: Whether DDP already wraps the model.
        materializes: Whether FSDP will materialize the meta tensors, so they must be resized first.
        policy: That of the run, if this is not a direct call. In a run, an option that is off is
            not reported, and neither is what could not be checked.
        needs: The options without whose change the run would raise.
    """

    def __init__(
        self,
        processor: object,
        root: nn.Module | None,
        options: Options,
        *,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        wrapped: bool = False,
        materializes: bool = False,
        policy: Policy | None = None,
        needs: Sequence[str] = (),
    ) -> None:
        tokenizer = find_tokenizer(processor)
        if tokenizer is None:
            raise FixkitError(
                f"{type(processor).__name__} is not a tokenizer. Pass a transformers tokenizer, "
                "or a processor that holds one."
            )
        if root is not None and not isinstance(root, nn.Module):
            raise FixkitError(f"The model is a {type(root).__name__}. Pass a torch.nn.Module.")
        self._processor, self._options, self._optimizers = processor, options, optimizers
        self._wrapped = wrapped or isinstance(root, nn.parallel.DistributedDataParallel)
        self._materializes = materializes
        self._policy, self._needs = policy, needs
        self._findings: list[Finding] = []
        self.vocabulary = Vocabulary(tokenizer)
        self.chat = read_template(self.vocabulary, processor)
        self.model = None if root is None else self._find_model(root)

    def check(self) -> None:
        """Raise if a token that every batch may hold has no embedding and cannot get one."""
        vocabulary, model = self.vocabulary, self.model
        if model is None or not (self._options.grow_embeddings and self._may("grow_embeddings")):
            return
        used = {vocabulary.id(role) for role in ("bos", "eos", "pad")} | {*self.chat.template_ids}
        names = {n: vocabulary.tokens[n] for n in used if n is not None}
        if self._adds_pad() and (pad := dedicated_pad(vocabulary, self.text_ids())):
            names[vocabulary.ids.get(pad[0], vocabulary.size)] = pad[0]
        missing = [
            repr(name) for number, name in sorted(names.items()) if number >= model.vocab_size
        ]
        if missing and (reason := self.cannot_grow(model)) is not None:
            raise FixkitError(
                f"The embeddings have no entry for {', '.join(missing)} and cannot grow: {reason}. "
                "Call resize_token_embeddings before the model is wrapped or quantised."
            )

    def run(self) -> list[Finding]:
        """Make every change that the options allow, and return the findings."""
        self.check()
        self._fill_special_tokens()
        if self.model is not None:
            self._grow(self.model)
            self._align(self.model)
        if self._policy is None:
            if self.model is not None:
                self._look_for_untrained(self.model)
            self._findings += self.chat.findings
        return self._findings

    def _find_model(self, root: nn.Module) -> TextModel | None:
        size = self.vocabulary.ordinary_size
        found = [m for module in dict.fromkeys(find_models(root)) if (m := describe(module, size))]
        if len(found) > 1:  # A student beside its frozen teacher.
            trained = [m for m in found if is_trainable(m.module)]
            found = trained if len(trained) == 1 else found
        if len(found) > 1:
            seen = f"The module holds {len(found)} models, and the tokenizer could be any one's."
            advice, topic = "Call fixkit.normalize_tokenizer with the right one.", "several models"
        elif found and (embedded := found[0].vocab_size) < size:
            seen = f"The tokenizer has {size:,} ordinary tokens; the model has {embedded:,}."
            advice = "The model was not changed. Check that the two belong together."
            topic = f"vocabulary larger than {embedded}"
        elif not found and any(isinstance(module, nn.Embedding) for module in root.modules()):
            seen = "The model has no get_input_embeddings method that names its token embedding."
            advice, topic = "Its size and ids were not checked.", "no input embeddings"
        else:
            return found[0] if found else None
        finding = warning(seen, advice, topic=topic)
        if self._policy is not None and len(found) != 1:
            finding = dataclasses.replace(finding, status="not_needed")
        self._findings.append(finding)
        return None

    def _fill_special_tokens(self) -> None:
        vocabulary, model = self.vocabulary, self.model
        for step in fill_eos_bos_unk(vocabulary, model):
            self._apply(step, "fill_special_tokens")
        if self._findings:  # The template may write a token that has just been set.
            self.chat = read_template(vocabulary, self._processor)
        text_ids = self.text_ids()
        if self._options.add_pad_token and (pad := dedicated_pad(vocabulary, text_ids)):
            self._apply(pad[1], "add_pad_token")
            self.vocabulary = Vocabulary(vocabulary.tokenizer)
        if not self._adds_pad() and (change := fill_pad(vocabulary, model, text_ids)) is not None:
            self._apply(change, "fill_special_tokens")
            self.remember_pad()

    def remember_pad(self) -> None:
        """Note that this fix chose the pad token, so that it can keep it out of the config."""
        reused, model = self.vocabulary.id("pad"), self.model
        if reused in self.text_ids() and not (model and reused in ids_in(model.config, "pad")):
            reused_pads[self.vocabulary.tokenizer] = reused

    def _grow(self, model: TextModel) -> None:
        vocabulary, old = self.vocabulary, model.vocab_size
        missing = sorted(number for number in vocabulary.added if number >= old)
        if not missing or (self._policy is not None and not self._options.grow_embeddings):
            return
        seen = f"The embeddings had no entry for {vocabulary.show(missing)}."
        reason = self.cannot_grow(model)
        if not self._options.grow_embeddings:
            reason = "the settings forbid it"
        elif self.waits_for_weights(model):
            reason = "their weights are not loaded"
        if reason is not None:
            advice = f"They cannot grow: {reason}. A batch with such a token will fail."
            self._findings.append(warning(seen, advice, "grow_embeddings", UNCOVERED))
            return
        done = f"They grew from {old:,} to {vocabulary.size:,} tokens."
        finding = dataclasses.replace(self._decide(seen, done, "grow_embeddings"), topic=GROWN)
        with no_safety_net():
            if finding.status == "fixed" and resize_embeddings(
                model, vocabulary.size, self._optimizers
            ):
                done += " Their optimizer state was reset."
                finding = dataclasses.replace(finding, done=done)
        self._findings.append(finding)

    def waits_for_weights(self, model: TextModel) -> bool:
        """Whether the embeddings are on the meta device, and a later call will find them loaded."""
        on_meta = any(p.is_meta for table in model.tables for p in table.parameters())
        return on_meta and not self._materializes

    def _align(self, model: TextModel) -> None:
        vocabulary = self.vocabulary
        for step in align_configs(vocabulary, model, self.text_ids()):
            self._apply(step, "align_ids")
        end_of_turn = end_of_turn_id(vocabulary, model, self.chat)
        self._apply(stop_at(vocabulary, model, end_of_turn), "stop_at_end_of_turn")
        reused = reused_pads.get(vocabulary.tokenizer)
        undoes = self._options.align_ids or self._policy is not None
        if reused is not None and reused == vocabulary.id("pad") and undoes:
            unset_config_pad(model, reused)

    def _look_for_untrained(self, model: TextModel) -> None:
        vocabulary = self.vocabulary
        if found := frozen_untrained(vocabulary, model, self.chat.template_ids):
            self._findings.append(untrained_warning(vocabulary, found))

    def _apply(self, step: Change | Finding | None, option: str) -> None:
        asked = getattr(self._options, option)
        if step is None or not (asked or self._policy is None):
            return
        if isinstance(step, Finding):
            self._findings.append(step)
        elif not asked:
            self._findings.append(warning(step.seen, "It was left, as the settings ask.", option))
        else:
            self._findings.append(finding := self._decide(step.seen, step.done, option))
            if finding.status == "fixed":
                with no_safety_net():
                    step.apply()

    def _decide(self, seen: str, done: str, option: str) -> Finding:
        change = fixed(seen, done, option, "rescued" if option in self._needs else "changed_result")
        return (self._policy or Policy()).decide(change, _WOULD[option])

    def _may(self, option: str) -> bool:
        return self._decide("", "", option).status == "fixed"

    def _adds_pad(self) -> bool:
        return self._options.add_pad_token and self._may("add_pad_token")

    def text_ids(self) -> set[int]:
        """Return the special ids that occur in real text."""
        return special_ids_in_text(self.vocabulary, self.model, self.chat.template_ids)

    def cannot_grow(self, model: TextModel) -> str | None:
        """Return why the embeddings cannot be resized, or None."""
        return "DDP already wraps them" if self._wrapped else unsupported_reason(model)


def untrained_warning(vocabulary: Vocabulary, numbers: list[int]) -> Finding:
    """Return the warning about these tokens, whose embeddings the run cannot learn."""
    seen = f"The embeddings of {vocabulary.show(numbers)} look untrained, and are frozen."
    advice = "Train the embeddings and the head too (with PEFT: modules_to_save)."
    return warning(seen, advice, topic=UNTRAINED)
