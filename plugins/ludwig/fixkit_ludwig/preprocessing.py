"""Stores texts without truncation, and keeps Ludwig from reusing a cache that is stale."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from ludwig.data.cache.types import wrap
from ludwig.features.text_feature import TextFeatureMixin
from ludwig.utils.llm_utils import get_context_len
from ludwig.utils.strings_utils import UNKNOWN_SYMBOL
from ludwig.utils.tokenizers import HFTokenizer
from transformers import AutoConfig

from fixkit import Finding, Session
from fixkit.adapting import safety_net
from fixkit_ludwig import findings, fixed_upstream, modes
from fixkit_ludwig.cells import KEEP_WORDS, patched_cells
from fixkit_ludwig.patching import ScopedPatch
from fixkit_ludwig.token_ids import LEADING_PAD, AddedIds, Ids

Function = Callable[..., Any]

_CACHE_VERSION = 2
"""Part of the cache key. Raise it when the stored ids change their meaning."""

_FILLS = ("fill_value", "computed_fill_value")
_add_data = ScopedPatch("add_feature_data")
_get_cache = ScopedPatch("get_dataset_cache")


class BaseModelInfo:
    """The tokenizer and the context length of a Ludwig config's base model, as they are now."""

    def __init__(self, config: Any, notify: Callable[[Finding], None]) -> None:
        options = {"trust_remote_code": True} if getattr(config, "trust_remote_code", 0) else {}
        self.tokenizer = HFTokenizer(config.base_model, **options).tokenizer
        self.context = get_context_len(AutoConfig.from_pretrained(config.base_model, **options))
        self.added_ids = AddedIds.of(self.tokenizer, notify)
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        content = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        self.digest = _digest([content, vars(self.added_ids), self.context])


@contextlib.contextmanager
def patched_preprocessing(
    model: Any, session: Session, base_model: Callable[[], BaseModelInfo]
) -> Iterator[None]:
    """Patch Ludwig's preprocessing for one ``LudwigModel``, inside the block."""
    config = session.config
    if config.tokenizer.enabled:
        for feature in (model.training_set_metadata or {}).values():
            if isinstance(feature, dict) and "unknown_symbol" in feature:
                _restore_fills(feature["preprocessing"], feature, session)
    add = functools.partial(_add_feature_data, model, session, base_model)
    get = functools.partial(_get_dataset_cache, session, base_model)
    with (
        _add_data.apply(TextFeatureMixin, add),
        _get_cache.apply(_cache_class(model), get),
        patched_cells(model, session, lambda: _gate(session, base_model())),
    ):
        yield


def _gate(session: Session, base_model: BaseModelInfo) -> modes.Gate:
    fails = session.config.tokenizer.enabled and fixed_upstream.fails_on(base_model.tokenizer)
    return modes.Gate(session.report.policy, fails)


def _cache_class(model: Any) -> type:
    classes = type(model.backend.cache).__mro__
    return [kind for kind in classes if "get_dataset_cache" in vars(kind)][-1]


def _get_dataset_cache(
    session: Session,
    base_model: Callable[[], BaseModelInfo],
    get: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Ludwig's key leaves out the tokenizer, the columns' names and all files but the first."""
    cache = get(*args, **kwargs)
    config = session.config
    if (config.tokenizer.enabled or config.collate.enabled) and _gate(
        session, base_model()
    ).is_open:
        _, settings, *data = args
        splits = enumerate((*data, *kwargs.values()))
        files = [(place, wrap(one).checksum) for place, one in splits if one is not None]
        features = (*settings["input_features"], *settings["output_features"])
        columns = [feature["column"] for feature in features]
        switches = [config.tokenizer.enabled, config.collate.enabled]
        switches.append(KEEP_WORDS in session.report.policy.forced)
        parts = [cache.checksum, _CACHE_VERSION, base_model().digest, files[1:], columns, switches]
        cache.checksum = _digest(parts)
    return cache


def _add_feature_data(
    model: Any,
    session: Session,
    base_model: Callable[[], BaseModelInfo],
    add: Function,
    feature: dict[str, Any],
    texts: Any,
    results: Any,
    all_metadata: dict[str, Any],
    settings: dict[str, Any],
    backend: Any,
    *args: Any,
) -> Any:
    if settings.get("pretrained_model_name_or_path") != model.config_obj.base_model:
        return add(feature, texts, results, all_metadata, settings, backend, *args)
    metadata = all_metadata[feature["name"]]
    fills = {key: settings[key] for key in _FILLS if key in settings}
    is_prompt = feature["name"] == model.config_obj.input_features[0].name
    collates, engine = session.config.collate.enabled, backend.df_engine
    tokenize = functools.partial(_tokenize, texts[feature["column"]], metadata, settings, engine)
    if collates and _gate(session, base_model()).is_open:
        results[feature["proc_column"]] = tokenize(base_model(), is_prompt, session)
        # As Ludwig's own function does, which can leave None.
        settings.update({key: metadata[key] for key in ("padding_symbol", "unknown_symbol")})
        settings.update(
            {k: metadata["unknown_symbol"] for k in fills if fills[k] == UNKNOWN_SYMBOL}
        )
    else:
        add(feature, texts, results, all_metadata, settings, backend, *args)
        with safety_net(session.report.add, "collate", "the check of the texts"):
            if collates:  # Only for what it reports.
                tokenize(base_model(), is_prompt, session)
    keeps_fills = session.config.tokenizer.enabled and not session.report.policy.observes
    if keeps_fills and metadata["unknown_symbol"] is None:
        settings.update(fills)
    return results


def _restore_fills(settings: dict[str, Any], metadata: dict[str, Any], session: Session) -> None:
    if metadata["unknown_symbol"] is not None:
        return
    if settings["missing_value_strategy"] == "fill_with_const":
        modes.may(session, findings.NO_UNK)
    if not session.report.policy.observes:
        settings.update({key: UNKNOWN_SYMBOL for key in _FILLS if settings.get(key) is None})


def _tokenize(
    texts: Any,
    metadata: dict[str, Any],
    settings: dict[str, Any],
    engine: Any,
    base_model: BaseModelInfo,
    is_prompt: bool,
    session: Session,
) -> Any:
    """Return a column of ids padded as Ludwig does, but as wide as the longest text needs."""
    tokenizer, context, pad = base_model.tokenizer, base_model.context, base_model.added_ids.pad
    gate, lowercase = _gate(session, base_model), settings["lowercase"]
    limit = settings["sequence_length"] or settings["max_sequence_length"]

    def encode(text: str) -> Any:
        ids: Ids = tokenizer.encode(text.lower() if lowercase else text, verbose=False)
        return np.array(ids, dtype=np.int32)

    encoded = engine.persist(engine.map_objects(texts, encode))
    lengths = engine.map_objects(encoded, len, meta=(encoded.name, int))
    longest = int(engine.compute(lengths.max())) if len(lengths) else 0
    # One token past the context is enough for the batch to show that the text is too long.
    needed = min(longest, limit or longest, context + 1)
    width = max(needed, int(metadata["max_sequence_length"]), 1)
    if needed > metadata["max_sequence_length"]:
        session.report.add(gate.decide(findings.CUT_TO_TRAINING_LENGTH))
    if not gate.is_open:  # In what Ludwig stores, such a token looks like padding.
        starts = engine.map_objects(encoded, lambda ids: pad in ids[:1], meta=(encoded.name, bool))
        if int(engine.compute(starts.sum())):
            cut = findings.PAD_IN_PROMPT if is_prompt else findings.PAD_IN_RESPONSE
            session.report.add(gate.decide(cut))
    if limit and longest > limit:
        count = int(engine.compute((lengths > limit).sum()))
        part = "prompts" if is_prompt else "responses"
        seen = f"{count:,} {part} are longer than their feature's limit of {limit:,} tokens."
        done = "They lose their end, as the config asks. Unset max_sequence_length to keep it."
        session.report.add(Finding("collate", "warning", seen, done, "collate"))

    def store(ids: Any) -> Any:
        ids = ids[:limit]
        if len(ids) > width:
            ids = np.concatenate([ids[:1], ids[1 - width :]]) if is_prompt else ids[:width]
        stored = np.full(width, pad, dtype=np.int32)
        stored[width - len(ids) :] = ids
        if len(ids) and ids[0] == pad:
            stored[width - len(ids)] = LEADING_PAD
        return stored

    return engine.map_objects(encoded, store)


def _digest(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
