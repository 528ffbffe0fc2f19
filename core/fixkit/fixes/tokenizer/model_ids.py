"""Makes the model's config and generation config agree with the tokenizer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fixkit.fixes.tokenizer.change import Change, warning
from fixkit.fixes.tokenizer.model import TextModel, ids_in, layer_of
from fixkit.fixes.tokenizer.vocabulary import Vocabulary
from fixkit.report.finding import Finding

_Edit = tuple[Any, str, int | list[int]]


def align_configs(
    vocabulary: Vocabulary, model: TextModel, text_ids: set[int]
) -> Iterator[Change | Finding]:
    """Yield changes and warnings for the configs. The tokenizer's ids win: the data has them."""
    bos, eos, pad = (_embedded_id(vocabulary, model, role) for role in ("bos", "eos", "pad"))
    edits: list[_Edit] = []
    if model.generation is not None:
        aliased = [role for role in ("bos", "eos") if _is_aliased(vocabulary, model, role)]
        for role in aliased:
            own = ids_in(model.config, role)
            seen = (
                f"The tokenizer's {role.upper()}, {vocabulary.name(role)!r}, is another of its "
                f"special tokens too; the model's is {vocabulary.show(own[:1])}."
            )
            advice = f"If that is a mistake, set {role}_token before tokenizing."
            yield warning(seen, advice, topic=f"aliased {role}, model has {own[0]}")
        if eos is not None:
            edits += _eos_edits(vocabulary, model, eos, keep_config="eos" in aliased)
        # A decoder may start from the config's BOS, which then differs on purpose.
        if bos is not None and "bos" not in aliased and not model.is_encoder_decoder:
            holders = (model.config, model.generation)
            edits += [(c, "bos", bos) for c in holders if ids_in(c, "bos") not in ([], [bos])]

    if pad is not None:
        own = ids_in(model.config, "pad")
        if own and own != [pad] and _computes_with_pad(model):
            seen = f"The tokenizer pads with id {pad}, but the model computes with {own[0]}."
            advice = "Set the tokenizer's pad_token_id to the model's."
            yield warning(seen, advice, topic=f"different pad, model has {own[0]}")
        else:
            edits += _pad_edits(model, pad, shared=pad in text_ids)

    if edits:
        named = dict.fromkeys(f"{role}_token_id={value}" for _, role, value in edits[::-1])
        edited = {id(holder) for holder, _, _ in edits}
        names = [("config", model.config), ("generation config", model.generation)]
        where = " and ".join(name for name, holder in names if id(holder) in edited)
        seen = f"The model's {where} did not have the tokenizer's ids."
        yield Change(seen, f"Set {', '.join(sorted(named))}.", partial(_apply_edits, edits))


def stop_at(vocabulary: Vocabulary, model: TextModel, end_of_turn: int | None) -> Change | None:
    """Return the change that makes generation stop where the chat template ends a turn."""
    stops = ids_in(model.generation, "eos")
    if model.generation is None or end_of_turn is None or end_of_turn in stops:
        return None
    if end_of_turn >= model.vocab_size:
        return None
    seen = f"The chat template ends a turn with {vocabulary.show([end_of_turn])}, which is not EOS."
    edit: _Edit = model.generation, "eos", [*stops, end_of_turn]
    return Change(seen, "Generation now stops at it too.", partial(_apply_edits, [edit]))


def unset_config_pad(model: TextModel, pad: int) -> None:
    """Remove a pad id from the config if that token also occurs in real text.

    A trainer may copy the tokenizer's pad id there. Reloading would then freeze its embedding.
    """
    live = getattr(layer_of(model.embedding), "padding_idx", None)
    if live is None and ids_in(model.config, "pad") == [pad] and not _needs_pad(model):
        model.config.pad_token_id = None


def _eos_edits(
    vocabulary: Vocabulary, model: TextModel, eos: int, *, keep_config: bool
) -> list[_Edit]:
    edits: list[_Edit] = []
    own, stops = ids_in(model.config, "eos"), ids_in(model.generation, "eos")
    # A config may name any one of the generation config's ids.
    agreed = eos in own or (eos in stops and any(number in stops for number in own))
    if model.config is not None and not agreed and not keep_config:
        edits.append((model.config, "eos", [*own, eos] if len(own) > 1 else eos))
    if eos not in stops:
        kept = stops or own
        if len(kept) == 1 and (kept[0] == eos or not vocabulary.is_control_token(kept[0])):
            kept = []  # A default from some other vocabulary.
        value = list(dict.fromkeys([*kept, eos])) if kept else eos
        edits.append((model.generation, "eos", value))
    return edits


def _pad_edits(model: TextModel, pad: int, *, shared: bool) -> list[_Edit]:
    holders = [model.generation]
    # On reload the config's pad id becomes the embedding's padding_idx, which gets no gradient.
    if _needs_pad(model) or not shared:
        holders.append(model.config)
    return [(c, "pad", pad) for c in holders if c is not None and ids_in(c, "pad") != [pad]]


def _needs_pad(model: TextModel) -> bool:
    """Whether the model reads the config's pad id: to find the last token, or to shift labels."""
    return model.is_encoder_decoder or (model.head is None and "num_labels" in vars(model.module))


def _computes_with_pad(model: TextModel) -> bool:
    """Whether the pretrained weights depend on the config's pad id, as offset positions do."""
    return model.is_encoder_decoder or any(
        "position" in name and getattr(module, "padding_idx", None) is not None
        for name, module in model.module.named_modules()
    )


def _is_aliased(vocabulary: Vocabulary, model: TextModel, role: str) -> bool:
    """Whether two special tokens share an id, although the model's config has a separate one."""
    number, own = vocabulary.id(role), ids_in(model.config, role)
    others = [vocabulary.id(other) for other in ("bos", "eos", "unk") if other != role]
    if number is None or number not in others or not own or number in own:
        return False
    return vocabulary.is_control_token(own[0]) and own[0] not in (*others, vocabulary.id("pad"))


def _embedded_id(vocabulary: Vocabulary, model: TextModel, role: str) -> int | None:
    number = vocabulary.id(role)
    return number if number is not None and number < model.vocab_size else None


def _apply_edits(edits: list[_Edit]) -> None:
    for holder, role, value in edits:
        setattr(holder, f"{role}_token_id", value)
