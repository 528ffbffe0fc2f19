"""Makes a tokenizer and its model agree, in place."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.tokenizer import ids, layout, roles
from fixkit.fixes.tokenizer.chat import read_chat
from fixkit.fixes.tokenizer.grow import grow
from fixkit.fixes.tokenizer.model import TextModel, describe, find_models, ids_in
from fixkit.fixes.tokenizer.outcome import Change, warning
from fixkit.fixes.tokenizer.untrained import frozen_untrained
from fixkit.fixes.tokenizer.vocabulary import Tokenizer, Vocabulary, find_tokenizer
from fixkit.report.finding import Finding

_UNCOVERED, _UNTRAINED = "uncovered tokens", "untrained rows"
WARNING_TOPICS = frozenset({_UNCOVERED, _UNTRAINED})

# For each tokenizer, the id of a token with a meaning of its own that this fix made the pad.
_lent_pads: weakref.WeakKeyDictionary[Tokenizer, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Switches:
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

    Ordinary text keeps its ids, no BOS is invented, and no existing row changes.

    Args:
        tokenizer: A transformers tokenizer, or a processor that holds one.
        model: Its model, before DDP or FSDP wraps it.
        optimizers: Optimizers that have already taken a step, whose state must grow too.
        fill_special_tokens: Give a missing or unknown special token an existing one.
        add_pad_token: Add a pad token where padding would share one with EOS, BOS or UNK.
        align_ids: Write the tokenizer's ids to the config and the generation config.
        stop_at_end_of_turn: Make generation stop where the chat template ends a turn.
        grow_embeddings: Give the embeddings and the head rows for added tokens.

    Returns:
        What was seen and done.

    Raises:
        FixkitError: If ``tokenizer`` is none, or a token that is certain to be used has no row and
            cannot get one. Nothing has then been changed.
    """
    if isinstance(optimizers, torch.optim.Optimizer):
        optimizers = [optimizers]
    switches = Switches(
        fill_special_tokens, add_pad_token, align_ids, stop_at_end_of_turn, grow_embeddings
    )
    return Job(tokenizer, model, switches, optimizers=optimizers).run()


class Job:
    """One pass over a tokenizer and its model.

    Args:
        holder: The tokenizer, or a processor that holds it.
        root: The model, under any wrappers.
        switches: Which changes may be made.
        optimizers: The optimizers that already exist.
        wrapped: Whether DDP already wraps the model.
        training: Whether the model may be trained.
        materializes: Whether meta tensors will be sharded as they get memory, and must grow before.
    """

    def __init__(
        self,
        holder: object,
        root: nn.Module | None,
        switches: Switches,
        *,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        wrapped: bool = False,
        training: bool = True,
        materializes: bool = False,
    ) -> None:
        tokenizer = find_tokenizer(holder)
        if tokenizer is None:
            raise FixkitError(
                f"{type(holder).__name__} is not a tokenizer. Pass a transformers tokenizer, or a "
                "processor that holds one."
            )
        if root is not None and not isinstance(root, nn.Module):
            raise FixkitError(f"The model is a {type(root).__name__}. Pass a torch.nn.Module.")
        self._holder, self._switches, self._optimizers = holder, switches, optimizers
        self._wrapped = wrapped or isinstance(root, nn.parallel.DistributedDataParallel)
        self._training, self._materializes = training, materializes
        self._findings: list[Finding] = []
        self._vocabulary = Vocabulary(tokenizer)
        self._chat = read_chat(self._vocabulary, holder)
        self._model = None if root is None else self._find_model(root)

    def check(self) -> None:
        """Raise if a token that every batch may hold has no row and cannot get one."""
        vocabulary, model = self._vocabulary, self._model
        if model is None or not self._switches.grow_embeddings:
            return
        used = {vocabulary.id(role) for role in ("bos", "eos", "pad")} | {*self._chat.markers}
        names = {n: vocabulary.tokens[n] for n in used if n is not None}
        if self._switches.add_pad_token and (pad := roles.own_pad(vocabulary, self._meaningful())):
            names[vocabulary.ids.get(pad[0], vocabulary.size)] = pad[0]
        missing = [repr(name) for number, name in sorted(names.items()) if number >= model.rows]
        if missing and (reason := self._obstacle(model)) is not None:
            raise FixkitError(
                f"The embeddings have no row for {', '.join(missing)} and cannot grow: {reason}. "
                "Call resize_token_embeddings before the model is wrapped or quantised."
            )

    def run(self) -> list[Finding]:
        """Make every change that the switches allow, and return the findings."""
        self.check()
        self._fill_roles()
        if self._model is not None:
            self._cover(self._model)
            self._align(self._model)
            self._look_for_untrained(self._model)
        self._findings += self._chat.findings
        seen = "The special tokens are in order."
        if self._model is not None:
            seen = "The tokenizer and the model agree."
        return self._findings or [Finding("tokenizer", "not_needed", seen, setting="tokenizer")]

    def _find_model(self, root: nn.Module) -> TextModel | None:
        size = self._vocabulary.ordinary_size
        found = [m for module in dict.fromkeys(find_models(root)) if (m := describe(module, size))]
        if len(found) > 1:  # A student beside its frozen teacher.
            trained = [m for m in found if any(p.requires_grad for p in m.module.parameters())]
            found = trained if len(trained) == 1 else found
        if len(found) > 1:
            seen = f"The module holds {len(found)} models, and the tokenizer could be any one's."
            advice = "Call fixkit.normalize_tokenizer with the right one."
        elif found and found[0].rows < size:
            seen = f"The tokenizer has {size:,} ordinary tokens; the model has {found[0].rows:,}."
            advice = "The model was left. Check that the two belong together."
        elif not found and any(isinstance(module, nn.Embedding) for module in root.modules()):
            seen = "The model has no get_input_embeddings method that names its token embedding."
            advice = "Its size and ids were not checked."
        else:
            return found[0] if found else None
        self._findings.append(warning(seen, advice))
        return None

    def _fill_roles(self) -> None:
        vocabulary, model = self._vocabulary, self._model
        for step in roles.fill_roles(vocabulary, model):
            self._take(step, "fill_special_tokens")
        if self._findings:  # The template may write a token that has just been set.
            self._chat = read_chat(vocabulary, self._holder)
        meaningful = self._meaningful()
        if self._switches.add_pad_token:
            if (pad := roles.own_pad(vocabulary, meaningful)) is not None:
                self._take(pad[1], "add_pad_token")
                self._vocabulary = Vocabulary(vocabulary.tokenizer)
        elif (lend := roles.fill_pad(vocabulary, model, meaningful)) is not None:
            self._take(lend, "fill_special_tokens")
            lent = vocabulary.id("pad")
            if lent in meaningful and not (model and lent in ids_in(model.config, "pad")):
                _lent_pads[vocabulary.tokenizer] = lent

    def _cover(self, model: TextModel) -> None:
        vocabulary, old = self._vocabulary, model.rows
        missing = sorted(number for number in vocabulary.added if number >= old)
        if not missing:
            return
        seen = f"The embeddings had no row for {vocabulary.show(missing)}."
        reason = self._obstacle(model)
        on_meta = any(p.is_meta for table in model.tables for p in table.parameters())
        if not self._switches.grow_embeddings:
            reason = "the settings forbid it"
        elif on_meta and not self._materializes:
            reason = "their weights are not loaded"
        if reason is not None:
            advice = f"They cannot grow: {reason}. A batch with such a token will fail."
            self._findings.append(warning(seen, advice, "grow_embeddings", _UNCOVERED))
            return
        done = f"They grew from {old:,} to {vocabulary.size:,} rows."
        if grow(model, vocabulary.size, self._optimizers):
            done += " Their optimizer state starts afresh."
        setting = "tokenizer.grow_embeddings"
        self._findings.append(Finding("tokenizer", "fixed", seen, done, setting))

    def _align(self, model: TextModel) -> None:
        vocabulary = self._vocabulary
        for step in ids.align(vocabulary, model, self._meaningful()):
            self._take(step, "align_ids")
        self._take(ids.stop_at(vocabulary, model, self._chat.end_of_turn), "stop_at_end_of_turn")
        lent = _lent_pads.get(vocabulary.tokenizer)
        if lent is not None and lent == vocabulary.id("pad") and self._switches.align_ids:
            ids.withhold_pad(model, lent)

    def _look_for_untrained(self, model: TextModel) -> None:
        vocabulary = self._vocabulary
        if self._training and (found := frozen_untrained(vocabulary, model, self._chat.markers)):
            seen = f"The rows of {vocabulary.show(found)} look untrained, and they are frozen."
            advice = "Train the embeddings and the head too (with PEFT: modules_to_save)."
            self._findings.append(warning(seen, advice, topic=_UNTRAINED))

    def _take(self, step: Change | Finding | None, switch: str) -> None:
        if isinstance(step, Change):
            step = step.settle(switch, getattr(self._switches, switch))
        if step is not None:
            self._findings.append(step)

    def _meaningful(self) -> set[int]:
        return roles.meaningful_ids(self._vocabulary, self._model, self._chat.markers)

    def _obstacle(self, model: TextModel) -> str | None:
        return "DDP already wraps them" if self._wrapped else layout.obstacle(model)
