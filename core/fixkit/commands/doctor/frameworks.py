"""The frameworks that are installed, read from their metadata. None is imported."""

from __future__ import annotations

import importlib.metadata

import pluggy
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from fixkit.commands.page import Page

_TORCH = {"torch": ">=2.3"}


def is_supported(version: str, versions: str) -> bool:
    """Whether ``version`` meets one of the specifiers. A nightly counts as its release."""
    try:
        release = Version(version).base_version
        return any(release in SpecifierSet(part) for part in versions.split(" or "))
    except (InvalidSpecifier, InvalidVersion):
        return False


def show_frameworks(page: Page, manager: pluggy.PluginManager) -> None:
    """List each distribution that an adapter names, with its version and the verdict."""
    page.heading("Frameworks")
    answers = [_TORCH, *reversed(manager.hook.fixkit_list_frameworks())]
    missing = []
    for name, versions in (item for answer in answers for item in answer.items()):
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            missing.append(name)
            continue
        label = f"  {name:18} {version:14} "
        if is_supported(version, versions):
            page.paragraph("supported", "green", label=label)
        else:
            page.paragraph(f"not supported: install {versions}", "yellow", label=label)
    if missing:
        page.paragraph(", ".join(missing), "dim", label=f"  {'not installed':18} ")
