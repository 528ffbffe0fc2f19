"""Which of the plugin's own changes a run gets, and what a saved model keeps of that."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fixkit import Config, ConfigError, Finding, Policy, Session
from fixkit_ludwig import findings

SAVED_FILE = "fixkit.json"
OWN_PROMPTS = "ludwig_prompts"
"""The key of that file which says that the model was trained on prompts as Ludwig cuts them."""

_SAVED_KEYS = ("mode", "strict")


@dataclass(frozen=True)
class Gate:
    """Decides on the changes to the tokens. They are made together or not at all.

    Attributes:
        policy: That of the config in force.
        ludwig_fails: Whether Ludwig cannot read a single sample, as with no BOS. There is then no
            result to change, and whole samples are a rescue.
    """

    policy: Policy
    ludwig_fails: bool = False

    @property
    def is_open(self) -> bool:
        """Whether the model gets whole samples, and not Ludwig's own tokens."""
        return self.policy.allows("rescued" if self.ludwig_fails else "changed_result")

    def decide(self, finding: Finding) -> Finding:
        """Return a change's finding if it is made, and otherwise the warning in its place."""
        if finding.status != "fixed":
            return finding
        if self.ludwig_fails:
            finding = dataclasses.replace(finding, effect="rescued")
        return self.policy.decide(finding, findings.WOULD[finding.topic])


def may(session: Session, change: Finding) -> bool:
    """Report a change that is needed now, and return whether the mode allows it."""
    outcome = Gate(session.report.policy).decide(change)
    session.report.add(outcome)
    return outcome.status == "fixed"


def keys_to_save(section: Any) -> dict[str, Any]:
    """Return ``mode`` and ``strict``, if the user wrote them in this section of Ludwig's config."""
    if not isinstance(section, Mapping):
        return {}
    written = {str(key).strip().lower(): value for key, value in section.items()}
    config = Config(**{key: written[key] for key in _SAVED_KEYS if key in written})
    return {key: getattr(config, key) for key in _SAVED_KEYS if key in written}


def use_saved_keys(session: Session, folder: str) -> None:
    """Give the session a saved model's ``mode`` and ``strict``, unless it was given its own."""
    given = session.config_given
    written = session.config.model_fields_set if given else ()
    if keys := {k: v for k, v in keys_to_save(read_record(folder)).items() if k not in written}:
        session.config = session.config.model_copy(update=keys)
        session.config_given = given


def read_record(folder: str) -> dict[str, Any]:
    """Return what ``write_record`` left in a saved model's folder, which may be a URL."""
    from ludwig.utils import data_utils, fs_utils

    if not fs_utils.path_exists(path := os.path.join(folder, SAVED_FILE)):
        return {}
    try:
        return dict(data_utils.load_json(path))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{path} holds no JSON object ({error}). Repair or delete it.") from None


def write_record(folder: str, record: Mapping[str, Any]) -> None:
    """Save ``record`` beside Ludwig's files, or leave no file if it is empty."""
    from ludwig.utils import data_utils, fs_utils

    path = os.path.join(folder, SAVED_FILE)
    if record:
        data_utils.save_json(path, dict(record))
    elif fs_utils.path_exists(path):
        fs_utils.delete(path)
