"""What the tokenizer fix does to a run: what the user asked for, and what ends a crash."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from fixkit.common.collator_code import compares_with_pad_id, needs_pad_id
from fixkit.fixes.tokenizer.change import fixed, warning
from fixkit.fixes.tokenizer.early_pad import EarlyPad
from fixkit.fixes.tokenizer.embeddings import frozen_untrained
from fixkit.fixes.tokenizer.growth import ASK, Growth
from fixkit.fixes.tokenizer.missing_pad import PADDING_METHOD, ConfigPad, PadOnDemand
from fixkit.fixes.tokenizer.model import TextModel, ids_in
from fixkit.fixes.tokenizer.normalize import (
    UNCOVERED,
    Normalizer,
    Options,
    untrained_warning,
)
from fixkit.fixes.tokenizer.special_tokens import choose_pad, end_of_turn_id, use_as_pad
from fixkit.fixes.tokenizer.usage import TokenData
from fixkit.report.finding import Finding, Notify
from fixkit.steps import StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

_FILL, _GROW = "fill_special_tokens", "grow_embeddings"
_ROLES = ("bos", "eos", "pad")
_TOKEN_COLUMNS = ("labels", "input_ids")
_MOST_CHUNKS = 64
_OF_NONE = re.compile(r"NoneType|\bbool\b")  # A tensor that is compared with None gives a bool.
_OF_AN_INDEX = re.compile(r"out of bounds|device-side assert")


class RunFix:
    """The tokenizer fix for one model of a run that has a transformers tokenizer."""

    def __init__(self, run: Run, root: nn.Module) -> None:
        self._run, self._settings, self._policy = run, run.config.tokenizer, run.policy
        self._data = TokenData(run.datasets)
        names = [field.name for field in dataclasses.fields(Options)]
        needs = [name for name in names if f"tokenizer.{name}" in run.needs]
        forced = [name for name in names if f"tokenizer.{name}" in self._policy.forced]
        asked = {
            name: name in (*needs, *forced) and getattr(self._settings, name) for name in names
        }
        if self._settings.add_pad_token:  # A new token needs an embedding, and the configs its id.
            asked.update(add_pad_token=True, align_ids=self._settings.align_ids)
            asked[_GROW] = self._settings.grow_embeddings
        # The optimizer's state has the checkpoint's shapes too, and may be read later.
        self._keeps_size = run.resuming and any(
            growth.restored for module in root.modules() if (growth := Growth.of(module))
        )
        asked[_GROW] = asked[_GROW] and not self._keeps_size
        self._asked = Options(**asked)
        self.normalizer = Normalizer(
            run.tokenizer,
            root,
            self._asked,
            optimizers=run.optimizers,
            wrapped=run.sharding == "ddp" and run.wrapped,
            materializes=run.materializes,
            policy=self._policy,
            needs=needs,
        )

    def apply(self) -> list[Finding]:
        """Make the changes that are due now, prepare the others, and return the findings."""
        run, normalizer, model = self._run, self.normalizer, self.normalizer.model
        growth = self._growth()
        findings = list(normalizer.run())
        if growth is not None:  # A pad token may have been added.
            growth = self._growth()
        if self._settings.fill_special_tokens:
            findings += self._special_tokens()
        elif (waiting := PadOnDemand.of(normalizer.vocabulary.tokenizer)) is not None:
            waiting.remove()
        if model is None:
            return findings
        if growth is not None:
            growth.partners = list(self._partners(growth))
            findings += self._added_tokens(model, growth)
        if self._settings.align_ids:
            ConfigPad.watch(model, normalizer.vocabulary.tokenizer, self._policy, run.report.add)
        else:
            ConfigPad.stop(model)
        if run.training is not False:
            findings += self._untrained(model)
        return findings

    def ends_of_text(self) -> Iterator[Finding]:
        """Warn if the data ends its texts with a token at which ``generate`` goes on."""
        vocabulary, model = self.normalizer.vocabulary, self.normalizer.model
        if model is None or model.generation is None or model.is_encoder_decoder:
            return
        end_of_turn = end_of_turn_id(vocabulary, model, self.normalizer.chat)
        stops = ids_in(model.generation, "eos")
        ends = {"stop_at_end_of_turn": end_of_turn, "align_ids": vocabulary.id("eos")}
        for option, end in ends.items():
            wanted = getattr(self._settings, option) and not getattr(self._asked, option)
            if end is None or end in stops or not wanted:
                continue
            if self._data.find({end}, _TOKEN_COLUMNS) and not self._data.find(
                stops, _TOKEN_COLUMNS
            ):
                seen = f"The samples end with {vocabulary.show([end])}, at which generate goes on."
                advice = f"Add it to the generation config, or set `tokenizer.{option}: true`."
                yield warning(seen, advice, option, "generation does not stop")
                return

    def _special_tokens(self) -> Iterator[Finding]:
        vocabulary, model = self.normalizer.vocabulary, self.normalizer.model
        for role in () if self._asked.fill_special_tokens else _ROLES:
            if (name := vocabulary.name(role)) and vocabulary.id(role) is None:
                label = role if role == "pad" else role.upper()
                seen = f"The {label} token {name!r} is not in the vocabulary, so it has UNK's id."
                advice = f"Add it with add_special_tokens, or set `tokenizer.{_FILL}: true`."
                yield warning(seen, advice, _FILL, f"missing {role}")
        tokenizer, text_ids = vocabulary.tokenizer, self.normalizer.text_ids()
        early = EarlyPad.of(tokenizer)
        if early is not None:
            self.normalizer.remember_pad()
        if vocabulary.name("pad") is not None or not hasattr(type(tokenizer), PADDING_METHOD):
            return
        # A collator may mask by the pad id, so it must be the one that the data is padded with.
        used = [early.number] if early is not None else sorted(self._data.padding())
        number = choose_pad(vocabulary, model, text_ids)
        if len(used) == 1 and vocabulary.is_control_token(used[0]):
            number = used[0]
        if number is None:
            return
        change = use_as_pad(vocabulary, model, number)
        seen = "The run pads, and the tokenizer had no pad token."
        finding = self._policy.decide(fixed(seen, change.done, _FILL, "rescued"), "set one")
        notify = self._run.report.relay()
        reused = number in text_ids and not (model and number in ids_in(model.config, "pad"))
        PadOnDemand(tokenizer, vocabulary.tokens[number], finding, notify, reused).install()

    def _growth(self) -> Growth | None:
        """Return the model's hooks for added tokens, if it has or needs any."""
        vocabulary, model = self.normalizer.vocabulary, self.normalizer.model
        if model is None:
            return None
        growth, facts = Growth.of(model.module), (vocabulary, self._policy, self._run.report.add)
        if not self._settings.grow_embeddings:
            if growth is not None:
                growth.remove()
            return None
        if growth is not None:
            growth.update(model, *facts)
        elif model.vocab_size < vocabulary.size:
            growth = Growth(model, *facts)
        return growth

    def _partners(self, growth: Growth) -> Iterator[Growth]:
        """Yield the hooks of each teacher or reference model that had the model's size."""
        for _, root in self._run.companions:
            fix = RunFix(dataclasses.replace(self._run, companions=()), root)
            if (other := fix._growth()) is not None and other.original == growth.original:
                if fix._asked.grow_embeddings:
                    fix.normalizer.run()
                other.watch_lookups(self._run.sharding == "none")
                yield other

    def _added_tokens(self, model: TextModel, growth: Growth) -> Iterator[Finding]:
        run, normalizer, vocabulary = self._run, self.normalizer, self.normalizer.vocabulary
        alone = run.sharding == "none"
        missing = {n for n in vocabulary.added if n >= model.vocab_size} - model.placeholder_ids
        reason = normalizer.cannot_grow(model)
        growth.watch_lookups(alone and reason is None)
        roles = missing & {vocabulary.id(role) for role in _ROLES}  # A collator adds these.
        is_unused = functools.partial(self._data.lacks, missing, _MOST_CHUNKS)
        growth.stop_syncing_if(is_unused if missing and not roles else None)
        if not missing or self._asked.grow_embeddings or normalizer.waits_for_weights(model):
            return
        # A step may replace an input id before the model sees it. One process can wait and see.
        can_wait = alone and reason is None
        columns = [*["labels"] * (model.head is not None), *["input_ids"] * (not can_wait)]
        used = self._data.find(missing, columns, 1 if can_wait else _MOST_CHUNKS)
        if used and reason is None and not self._keeps_size:
            growth.grow(used)
        elif not can_wait and (doubted := used or (roles if self._data.is_known else missing)):
            seen = f"The embeddings have no entry for {vocabulary.show(sorted(doubted))}."
            advice = ASK if reason is None else f"They cannot grow: {reason}."
            done = f"A batch with such a token will fail. {advice}"
            yield warning(seen, done, _GROW, UNCOVERED)

    def _untrained(self, model: TextModel) -> Iterator[Finding]:
        vocabulary, template_ids = self.normalizer.vocabulary, self.normalizer.chat.template_ids
        found = set(frozen_untrained(vocabulary, model, template_ids))
        if found and self._data.is_known:
            found = self._data.find(found, _TOKEN_COLUMNS)
        elif (growth := Growth.of(model.module)) is not None:
            found = {n for n in found if n in template_ids or n >= growth.original}
        else:
            found &= set(template_ids)
        if found:
            yield untrained_warning(vocabulary, sorted(found))


def pad_for_collator(tokenizer: Any, collate_fn: object, notify: Notify) -> None:
    """Set the missing pad token now if a collator reads its id and does not ask the tokenizer."""
    if (waiting := PadOnDemand.of(tokenizer)) is None or not needs_pad_id(collate_fn):
        return
    waiting.fill()
    is_bos = tokenizer.pad_token == tokenizer.bos_token != tokenizer.eos_token
    if tokenizer.pad_token is not None and is_bos and compares_with_pad_id(collate_fn):
        seen = "The pad token is now BOS, and the collator finds the padding by its id."
        advice = "It may mask each text's BOS. Mask by position, or set a pad token of its own."
        notify(warning(seen, advice, "add_pad_token", "BOS masked as padding"))


class LateChanges(StepWatcher):
    """Follows a run whose pad token, or whose larger embeddings, wait until they are needed."""

    fix = "tokenizer"
    checks = "the changes that wait until they are needed"

    def __init__(self, run: Run, waiting: PadOnDemand | None, growth: Growth | None) -> None:
        self._report, self._waiting, self._growth = run.report, waiting, growth
        self._is_first = True

    def before_backward(self, microbatch: object) -> None:
        """Give this process the pad token that the data loader's workers set in their copies."""
        waiting, is_first, self._is_first = self._waiting, self._is_first, False
        if is_first and waiting is not None and waiting.finding in self._report.findings:
            waiting.fill()

    def on_error(self, error: BaseException) -> None:
        """Name the key for a need that only the user's own code had. The text is just a hint."""
        text, raised = str(error), f"and training raised {type(error).__name__}."
        waiting = self._waiting
        if waiting and PadOnDemand.of(waiting.tokenizer) and _OF_NONE.search(text):
            advice = f"If your code reads its id, set one, or `tokenizer.{_FILL}: true`."
            seen = f"The tokenizer has no pad token, {raised}"
            self._report.add(warning(seen, advice, _FILL, "error without a pad token"))
        if self._growth and self._growth.is_pending and _OF_AN_INDEX.search(text):
            seen = f"The tokenizer has added tokens that the embeddings lack, {raised}"
            advice = f"If the labels hold one, resize them, or set `tokenizer.{_GROW}: true`."
            self._report.add(warning(seen, advice, _GROW, "error with missing embeddings"))
