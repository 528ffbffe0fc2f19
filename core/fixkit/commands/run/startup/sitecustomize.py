"""Turns fixkit on. ``fixkit run`` puts this folder on PYTHONPATH, so any Python may run this.

Most processes never import a framework, so nothing of fixkit is imported until one does.
"""

import os
import sys

# fixkit.commands.run.environment sets these.
_WATCHED = os.environ.get("FIXKIT_WATCHED_MODULES")
_COMPARING = "FIXKIT_COMPARE_FOLDER" in os.environ


class _FirstImportFinder:
    """Starts fixkit when one of these modules is looked for. It finds none itself."""

    def __init__(self, names: "list[str]") -> None:
        self._names = names

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._names:
            return None
        from importlib.util import find_spec

        names, self._names = self._names, []
        _start(names)
        return find_spec(name)  # The search begins again, with fixkit's hooks in front.


def _remove_from_sys_path() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]


def _import_hidden_sitecustomize() -> None:
    """Import the ``sitecustomize`` that this one hides. It takes this one's name."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


def _start(names: "list[str] | None") -> None:
    try:
        from fixkit.commands.run.import_hooks import watch_imports

        watch_imports(names)
        if _COMPARING:
            from fixkit.commands.compare.instrument import instrument_process

            instrument_process()
    except Exception as error:
        sys.stderr.write(
            f"fixkit: off in {sys.executable} ({error}). If this Python trains the model, "
            "install fixkit in it from your clone.\n"
        )


def _can_wait(names: "list[str]") -> bool:
    """Whether fixkit can start later: it is installed, and has missed no import."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    is_installed = any(finder.find_spec("fixkit", None) for finder in finders)
    return is_installed and not any(name in sys.modules for name in names)


def _enable_fixkit() -> None:
    names = None if _WATCHED is None else _WATCHED.split()
    if names is not None and not _COMPARING and _can_wait(names):
        sys.meta_path.insert(0, _FirstImportFinder(names))  # type: ignore[arg-type]
    else:
        _start(names)


if __name__ == "sitecustomize":
    _remove_from_sys_path()
    try:
        _import_hidden_sitecustomize()
    finally:
        _enable_fixkit()
