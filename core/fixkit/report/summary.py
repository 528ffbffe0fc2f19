"""The closing summary of a report: what changed a result, what was rescued, what is left."""

import re
from collections.abc import Sequence
from typing import Any

from fixkit.common.text import format_bytes
from fixkit.report.finding import Finding

_MOST_ENTRIES = 3
_INDENT = 20


def summarize(findings: Sequence[Finding], mode: str) -> dict[str, Any]:
    """Return the ``summary`` of the JSON report. Its lists hold the findings' settings."""
    fixed = [f for f in findings if f.status == "fixed"]
    changed = [f for f in fixed if f.effect == "changed_result"]
    rescued = [f for f in fixed if f.effect == "rescued"]
    unstated = [f for f in fixed if f.effect == "none"]  # From a plugin that gives no effect.
    attention = [f for status in ("stopped", "warning") for f in findings if f.status == status]
    saved = max((f.saved_bytes for f in fixed), default=0)
    memory = f"Logits of {format_bytes(saved)} were not stored for the loss, nor any copy of them."
    rows = {
        "Changed the result": _entries(changed),
        "Rescued": _entries(rescued),
        **({"Effect not stated": _entries(unstated)} if unstated else {}),
        "Memory saved": [memory if saved else "none"],
        "Needs attention": _entries(attention),
    }
    lines = [
        f"{'' if index else f'{label}:':{_INDENT}}{entry}"
        for label, entries in rows.items()
        for index, entry in enumerate(entries)
    ]
    return {
        "mode": mode,
        "changed_result": _settings(changed),
        "rescued": _settings(rescued),
        "saved_bytes": saved,
        "needs_attention": _settings(attention),
        "text": "\n".join(lines),
    }


def _settings(findings: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.setting or finding.fix for finding in findings))


def _entries(findings: Sequence[Finding]) -> list[str]:
    shown, rest = findings[:_MOST_ENTRIES], findings[_MOST_ENTRIES:]
    entries = [f"{_first_sentence(f.seen)} [{f.setting or f.fix}]" for f in shown]
    if rest:
        entries.append(f"And {len(rest)} more. [{', '.join(_settings(rest))}]")
    return entries or ["nothing"]


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) ", " ".join(text.split()), maxsplit=1)[0]
