"""Keeps blank cells, and words that pandas reads as missing, from being changed or dropped."""

from __future__ import annotations

import contextlib
import functools
import string
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd  # type: ignore[import-untyped]
from ludwig.data import preprocessing
from ludwig.utils.data_utils import get_sanitized_feature_name

from fixkit import Finding, Session
from fixkit.adapting import safety_net
from fixkit_ludwig import findings, modes
from fixkit_ludwig.patching import ScopedPatch

Function = Callable[..., Any]

KEEP_WORDS = "collate.keep_na_words"

_SAMPLE = "__sample__"
_CHECK = "the check of the cells"
_read_csv = ScopedPatch("read_csv")
_format_prompts = ScopedPatch("format_input_with_prompt")


@contextlib.contextmanager
def patched_cells(model: Any, session: Session, gate: Callable[[], modes.Gate]) -> Iterator[None]:
    """Patch how Ludwig reads a CSV file and fills its prompt template, inside the block."""
    # A model that was trained on Ludwig's own prompts predicts on such prompts.
    trained = model.model is not None and not model._fixkit.training
    with contextlib.ExitStack() as stack:
        if session.config.collate.enabled and not (trained and model.model._fixkit.own_prompts):
            read = functools.partial(_read, model.config_obj, session, gate)
            stack.enter_context(_read_csv.apply(pd, read))
            fill = functools.partial(_format, session, gate)
            stack.enter_context(_format_prompts.apply(preprocessing, fill))
        yield


def _format(
    session: Session,
    gate: Callable[[], modes.Gate],
    format_prompts: Function,
    column: str,
    table: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Ludwig writes ``str`` of a missing value into the prompt."""
    with safety_net(session.report.add, "collate", _CHECK):
        used = _template_columns(kwargs.get("template"), column)
        names = [name for name in table.columns if name in used]
        blank = [n for n in names if isinstance(table, pd.DataFrame) and table[n].isna().any()]
        if blank and _may(session, gate(), findings.BLANK_IN_PROMPT):
            table = table.assign(**{name: table[name].astype(object).fillna("") for name in blank})
    return format_prompts(column, table, *args, **kwargs)


def _read(
    config: Any,
    session: Session,
    gate: Callable[[], modes.Gate],
    read_csv: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Put back the cells that hold a word such as ``None``, which pandas has read as missing."""
    table = read_csv(*args, **kwargs)
    is_ludwigs = kwargs.get("dtype") is object and {"sep", "skiprows"} <= kwargs.keys()
    with safety_net(session.report.add, "collate", _CHECK):
        in_prompt, texts = _text_columns(config) if is_ludwigs else (set(), set())
        columns = {n: get_sanitized_feature_name(str(n)) for n in (table if is_ludwigs else ())}
        names = [n for n, c in columns.items() if c in in_prompt | texts and table[n].isna().any()]
        if not names:
            return table
        written = read_csv(*args, **{**kwargs, "keep_default_na": False, "na_values": [""]})
        for name in names:
            words = written[name][table[name].isna()].dropna()
            if words.empty:
                continue
            if columns[name] not in texts:
                keep = _may(session, gate(), findings.WORD_IN_PROMPT)
            else:
                keep = _may_keep(session, name, words)
            table = table.assign(**{name: written[name]}) if keep else table
    return table


def _may(session: Session, gate: modes.Gate, change: Finding) -> bool:
    session.report.add(outcome := gate.decide(change))
    return outcome.status == "fixed"


def _may_keep(session: Session, name: str, words: Any) -> bool:
    """Such a word may be an answer, or stand for one that is missing. Only the user knows."""
    if not session.config.collate.keep_na_words:
        return False
    shown = ", ".join(map(repr, words.unique()[:3]))
    seen = (
        f"The column {name!r} has {shown} in {len(words):,} of its rows. Ludwig reads that as "
        "missing, and by default drops a row without an answer."
    )
    done, topic = "They are kept as text.", f"missing words in {name}"
    change = Finding("collate", "fixed", seen, done, KEEP_WORDS, topic, "changed_result")
    doubt = f"If they do stand for missing values, set `{KEEP_WORDS}: false`."
    outcome = session.report.policy.decide(change, "keep them as text", doubt=doubt)
    session.report.add(outcome)
    return outcome is change


def _text_columns(config: Any) -> tuple[set[str], set[str]]:
    """Return the columns that a prompt template writes, and those that are a feature's text."""
    feature = config.input_features[0]
    prompts = (getattr(feature.preprocessing, "prompt", None), config.prompt)
    prompt = next((p for p in prompts if p is not None and (p.template or p.task)), None)
    answers = {output.column for output in config.output_features}
    if prompt is None:
        return set(), {feature.column, *answers}
    return _template_columns(prompt.template, feature.column), answers


def _template_columns(template: str | None, input_column: str) -> set[str]:
    """Return the columns that a template writes as text. Ludwig's default has only the input."""
    fields = string.Formatter().parse(f"{{{_SAMPLE}}}" if template is None else template)
    return {input_column if f == _SAMPLE else f for _, f, spec, _ in fields if f and not spec}
