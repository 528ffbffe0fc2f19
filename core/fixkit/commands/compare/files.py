"""Keeps a run from changing the files that were there before it, and removes those that it made.

A new file is made where the script wants it, so that native code can read it back, and is noted.
A write to an old file goes to a copy in the scratch folder, and deleting one does nothing. So no
old file is ever out of its place, however the run or ``fixkit compare`` ends. Only what was noted
is removed: anything else in a new folder may be another program's.
"""

from __future__ import annotations

import contextlib
import functools
import getpass
import hashlib
import os
import pkgutil
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_FILES = ("/proc/", "/sys/")

# Writers that do not go through Python's open(): module, name, and the path's position and keyword.
_NATIVE_WRITERS = (
    ("torch", "save", 1, "f"),
    ("torch", "serialization.save", 1, "f"),
    ("torch", "_C.ScriptModule.save", 0, "filename"),
    ("torch", "distributed.FileStore.__init__", 0, "file_name"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 0, "path"),
    ("tokenizers", "models.Model.save", 0, "folder"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 0, "where"),
)
# The same for those that may also read the file.
_NATIVE_EDITORS = (
    ("h5py", "File.__init__", 0, "name"),
    ("pyarrow", "OSFile", 0, "path"),  # pandas 3 writes Parquet through it.
    ("sqlite3", "connect", 0, "database"),
    ("sqlite3", "dbapi2.connect", 0, "database"),
)
_SQLITE_FILES = ("", "-journal", "-wal", "-shm")
# Downloads and compiled code are kept: a variable that names a cache, and the default place.
_CACHES = {
    "HF_HUB_CACHE": "{hf}/hub",
    "HF_DATASETS_CACHE": "{hf}/datasets",
    "HF_MODULES_CACHE": "{hf}/modules",
    "HF_XET_CACHE": "{hf}/xet",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": "{tmp}/torchinductor_{user}",
    "TRITON_CACHE_DIR": "~/.triton",
    "": "{cache}/torch/hub",
}


class FileGuard:
    """The files of one run. All its processes share the state, which is kept in ``folder``."""

    def __init__(self, folder: Path) -> None:
        self._folder = os.path.realpath(folder)
        self._scratch = os.path.dirname(self._folder) + os.sep
        self._started = os.stat(self._scratch + "plan.json").st_mtime

    def install(self) -> None:
        """Guard this process's files, for good."""
        handlers: dict[str, Callable[..., Any]] = {
            "builtins:open": self._open,
            "io:open": self._open,
            "os:open": self._os_open,
            "os:mkdir": self._mkdir,
            "os:link": self._link,
            "os:symlink": self._symlink,
            "os:truncate": self._truncate,
            "os:rmdir": self._rmdir,
            **dict.fromkeys(("os:remove", "os:unlink"), self._remove),
            **dict.fromkeys(("os:rename", "os:replace"), self._rename),
            **dict.fromkeys(("os:chmod", "os:utime"), self._set_metadata),
        }
        accessor = getattr(sys.modules["pathlib"], "_NormalAccessor", None)  # Python 3.10.
        for name, handler in handlers.items():
            module, _, attribute = name.partition(":")
            original = pkgutil.resolve_name(name)
            setattr(sys.modules[module], attribute, patched := _Patched(name, original, handler))
            if getattr(accessor, attribute, None) is original:
                setattr(accessor, attribute, patched)
        for entry in (*_NATIVE_WRITERS, *_NATIVE_EDITORS):
            hook = functools.partial(self._patch_native, *entry[1:], entry in _NATIVE_EDITORS)
            wrapt.register_post_import_hook(hook, entry[0])
        sys.addaudithook(self._audit)

    def remove_new_files(self) -> list[str]:
        """Remove what the run made, apart from caches. Its processes must have ended.

        Returns:
            What stays in its new folders, or under its names, since it may not have made that.
        """
        caches = tuple(os.path.join(cache, "") for cache in _cache_folders())
        noted = {os.fsdecode(note.read_bytes()) for note in Path(self._folder).glob("new-*")}
        left = set()
        for path in sorted(filter(os.path.isabs, noted), reverse=True):  # Contents go first.
            # A link may have taken the place of a new folder since.
            if os.path.join(path, "").startswith(caches) or path != _entry(path):
                continue
            with contextlib.suppress(OSError):
                if self._is_old(path):
                    left.add(path)
                elif os.path.islink(path) or not os.path.isdir(path):
                    os.unlink(path)
                else:
                    for inner in Path(path).iterdir():
                        if inner.is_socket() or inner.name == "__pycache__":
                            _discard(str(inner))
                    left.update(set(map(str, Path(path).iterdir())) - noted)
                    os.rmdir(path)
        return sorted(path for path in left if not os.path.join(path, "").startswith(caches))

    def _note(self, kind: str, path: str) -> str:
        return os.path.join(self._folder, f"{kind}-{hashlib.sha256(os.fsencode(path)).hexdigest()}")

    def _partial(self) -> str:
        return os.path.join(self._folder, f"partial-{os.urandom(8).hex()}")

    def _add_note(self, kind: str, path: str) -> None:
        Path(partial := self._partial()).write_bytes(os.fsencode(path))
        os.replace(partial, self._note(kind, path))

    def _is_free(self, path: str) -> bool:
        return path.startswith((self._scratch, *_NOT_FILES)) or f"{os.sep}__pycache__" in path

    def _is_noted(self, path: str) -> bool:
        return os.path.exists(self._note("new", path))

    def _is_old(self, path: str | None) -> bool:
        """Whether this is a file, folder or link that was there before the run.

        Another program, such as mv, may have given it a new name. Then its time shows it.
        """
        if path is None or self._is_free(path):
            return False
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return False
        if self._is_noted(path):
            # A file server's clock may be behind ours. Moving a file sets only its ctime.
            is_unmoved = status.st_mtime_ns == status.st_ctime_ns
            is_dated = os.path.exists(self._note("dated", str(status.st_ino)))
            if is_unmoved or is_dated or stat.S_ISDIR(status.st_mode):
                return False
        elif not any(self._is_noted(str(folder)) for folder in Path(path).parents):
            return True
        return status.st_mtime < self._started

    def _is_deleted(self, path: str | None) -> bool:
        """Whether the script takes this old file to be gone."""
        return path is not None and os.path.exists(self._note("deleted", path))

    def _note_if_new(self, path: str | None) -> None:
        if path is not None and not self._is_free(path) and not os.path.lexists(path):
            self._add_note("new", path)

    def _copy_of(self, path: str) -> str:
        return os.path.join(self._folder, "copies") + path

    def _place_for_copy(self, path: str) -> str:
        os.makedirs(os.path.dirname(copy := self._copy_of(path)), exist_ok=True)
        return copy

    def _redirect(self, given: Any, path: str | None, flags: int) -> Any:
        """Return what to open in place of ``given``, which is ``path``."""
        if path is None:
            return given
        if not flags & _WRITING:
            return self._copy_of(path) if os.path.isfile(self._copy_of(path)) else given
        is_deleted = self._is_deleted(path)
        if not self._is_old(path) or os.path.isdir(path) or (flags & os.O_EXCL and not is_deleted):
            return given
        copy = self._place_for_copy(path)
        if not self._is_free(linked := os.path.realpath(copy)):  # The script has put a link here.
            self._note_if_new(linked)
            return self._redirect(linked, linked, flags)
        if not (os.path.exists(copy) or is_deleted):
            partial = self._partial()  # Another rank must not open half of it.
            Path(partial).touch() if flags & os.O_TRUNC else shutil.copyfile(path, partial)
            os.replace(partial, copy)
        return copy

    def _open(self, call: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        letters = {"w": os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL, "+": os.O_RDWR}
        flags = sum(flag for letter, flag in letters.items() if letter in mode)
        return call(self._redirect(file, _resolve(file), flags), mode, *args, **kwargs)

    def _os_open(self, call: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        real = _resolve(path, kwargs.get("dir_fd"))
        if kwargs.get("dir_fd") is not None and flags & _WRITING:
            path = real  # The audit event does not have the folder.
        return call(self._redirect(path, real, flags), flags, *args, **kwargs)

    def _truncate(self, call: Any, path: Any, length: int) -> None:
        call(self._redirect(path, _resolve(path), os.O_RDWR), length)

    def _set_metadata(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        find = _resolve if kwargs.get("follow_symlinks", True) else _entry
        if self._is_old(real := find(path, kwargs.get("dir_fd"))):
            return
        if real is not None and self._is_noted(real):  # As shutil.copy2 gives it an old time.
            self._add_note("dated", str(os.lstat(real).st_ino))
        call(path, *args, **kwargs)

    def _mkdir(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_deleted(_entry(path, kwargs.get("dir_fd"))):
            call(path, *args, **kwargs)

    def _symlink(self, call: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_deleted(_entry(dst, kwargs.get("dir_fd"))):
            call(src, dst, *args, **kwargs)

    def _link(self, call: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = (
            _resolve(src, kwargs.get("src_dir_fd")),
            _entry(dst, kwargs.get("dst_dir_fd")),
        )
        if source and target and (self._is_old(source) or self._is_deleted(target)):
            shutil.copyfile(source, target)  # A write to a hard link would reach the old file.
        else:
            call(src, dst, **kwargs)

    def _remove(self, call: Any, path: Any, **kwargs: Any) -> None:
        entry = _entry(path, kwargs.get("dir_fd"))
        if entry and self._is_old(entry):
            self._add_note("deleted", entry)
            _discard(self._copy_of(entry))
        else:
            call(path, **kwargs)

    def _rmdir(self, call: Any, path: Any, **kwargs: Any) -> None:
        entry = _entry(path, kwargs.get("dir_fd"))
        if entry and not self._is_old(entry) and any(map(self._is_deleted, _contents(entry))):
            self._add_note("deleted", entry)
        else:
            self._remove(call, path, **kwargs)

    def _rename(self, call: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = (
            _entry(src, kwargs.get("src_dir_fd")),
            _entry(dst, kwargs.get("dst_dir_fd")),
        )
        if not (source and target):
            call(src, dst, **kwargs)
            return
        os.lstat(source)  # Raises as the rename would.
        if source == target:
            return
        contents = _contents(source)
        if not any(map(self._is_old, (source, target, *contents))):
            for inner in filter(self._is_noted, contents):
                self._add_note("new", target + inner.removeprefix(source))
            call(src, dst, **kwargs)
            return
        _discard(target := self._place_for_copy(target) if self._is_old(target) else target)
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(
                source, target, symlinks=True, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
        else:
            shutil.copyfile(source, target, follow_symlinks=False)
        os.remove(source) if self._is_old(source) else _discard(source)

    def _patch_native(self, name: str, index: int, keyword: str, reads: bool, module: Any) -> None:
        def redirect(given: Any) -> Any:
            path = _resolve(given)
            if path and keyword == "folder" and not self._is_free(path):
                os.makedirs(self._copy_of(path), exist_ok=True)
                return self._copy_of(path)
            for suffix in _SQLITE_FILES if path and keyword == "database" else ("",):
                self._note_if_new(path and path + suffix)
            return self._redirect(given, path, os.O_RDWR if reads else os.O_TRUNC)

        def wrapper(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
            mode = kwargs.get("mode", args[1] if len(args) > 1 else "r")
            if module.__name__ in ("h5py", "pyarrow") and mode in ("r", "rb"):
                return call(*args, **kwargs)
            if len(args) > index:
                args = (*args[:index], redirect(args[index]), *args[index + 1 :])
            elif keyword in kwargs:
                kwargs = {**kwargs, keyword: redirect(kwargs[keyword])}
            return call(*args, **kwargs)

        with contextlib.suppress(AttributeError):  # Not in this release.
            wrapt.wrap_function_wrapper(module, name, wrapper)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Note new files, and refuse a change of an old one that came past the patches."""
        if event == "open":
            if not args[2] & _WRITING:
                return
            made = _resolve(args[0])
            changed = [] if args[2] & os.O_EXCL or os.path.isdir(made or "") else [made]
        elif not event.startswith("os."):
            return
        elif event == "os.rename":
            changed = [_entry(args[0], args[2]), made := _entry(args[1], args[3])]
        elif event in ("os.remove", "os.rmdir"):
            made, changed = None, [_entry(*args)]
        elif event == "os.truncate":
            made, changed = None, [_resolve(args[0])]
        elif event in ("os.mkdir", "os.link", "os.symlink"):
            made, changed = _entry(args[event != "os.mkdir"], args[-1]), []
        else:
            return
        for path in filter(self._is_old, changed):
            raise PermissionError(f"fixkit compare does not let a run change {path}")
        self._note_if_new(made)


class _Patched(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands for a built-in function: it equals it, and does not bind as a method."""

    def __init__(self, name: str, original: Any, handler: Callable[..., Any]) -> None:
        super().__init__(original)
        self._self_name, self._self_handler = name, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_handler(self.__wrapped__, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._self_name,)

    def __deepcopy__(self, memo: Any) -> _Patched:
        return self


def _absolute(path: Any, dir_fd: int | None) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):  # A descriptor, or an open file.
        return None
    folder = "" if dir_fd is None or dir_fd < 0 else f"/proc/self/fd/{dir_fd}"
    return os.path.join(folder, os.fsdecode(path))


def _resolve(path: Any, dir_fd: int | None = None) -> str | None:
    """Return the file that a write to ``path`` reaches."""
    return ((name := _absolute(path, dir_fd)) and os.path.realpath(name)) or None


def _entry(path: Any, dir_fd: int | None = None) -> str | None:
    """Return the entry of a folder that ``path`` names, even if that is a link."""
    if not (name := _absolute(path, dir_fd)):
        return None
    folder, last = os.path.split(name.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), last))


def _contents(path: str) -> list[str]:
    """Return everything below a folder. No link is followed."""
    walk = () if os.path.islink(path) else os.walk(path)
    return [os.path.join(top, name) for top, folders, files in walk for name in folders + files]


def _discard(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def _cache_folders() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    names = {"cache": cache, "hf": os.environ.get("HF_HOME", f"{cache}/huggingface"), "user": ""}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names["user"] = getpass.getuser()
    folders = (
        os.environ.get(variable) or default.format(tmp=tempfile.gettempdir(), **names)
        for variable, default in _CACHES.items()
    )
    paths = (Path(folder).expanduser().resolve() for folder in folders)
    return [str(path) for path in paths if not Path.cwd().is_relative_to(path)]
