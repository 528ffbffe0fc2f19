"""The shared memory that mosaicml-streaming leaves behind when a run is killed. Read only."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import stat
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fixkit.commands.page import Page
from fixkit.common.text import plural

FOLDER = Path("/dev/shm")
PROCESSES = Path("/proc")

_SEGMENT = re.compile(
    r"([0-9]{6})_(locals|barrier|next_epoch|cache_usage|shard_states|shard_access_times|resume"
    r"|epoch_shape|epoch_data)"
)


@dataclass(frozen=True)
class Group:
    """The segments of one data set, which share a number, and the processes that use any."""

    number: str
    files: list[Path]
    size: int
    pids: list[int]


def find_groups(folder: Path) -> list[Group]:
    """Return this user's segments in ``folder``."""
    found: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for file in sorted(folder.glob("[0-9]*_*")):
        with contextlib.suppress(OSError):  # Its run has just ended.
            match, status = _SEGMENT.fullmatch(file.name), file.lstat()
            if match and stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid():
                found[match[1]][file] = status
    pids = _pids_by_file(folder.resolve()) if found else {}
    return [
        Group(
            number,
            list(files),
            sum(status.st_size for status in files.values()),
            sorted({pid for file in files for pid in pids.get(file.name, ())}),
        )
        for number, files in found.items()
    ]


def show_shared_memory(page: Page) -> None:
    """List the groups, and print the command that clears those which no process uses."""
    page.heading("Shared memory of mosaicml-streaming")
    if not (FOLDER.is_dir() and PROCESSES.is_dir()):
        page.paragraph(f"Not checked: this system has no {FOLDER}.", "dim", label="  ")
        return
    groups = find_groups(FOLDER)
    if not groups:
        page.paragraph(f"None of yours is in {FOLDER}.", label="  ")
    for group in groups:
        count = plural(len(group.files), "segment")
        label = f"  {group.number}_*  {count}, {group.size:,} bytes: "
        if group.pids:
            page.paragraph(f"in use by process {', '.join(map(str, group.pids))}", label=label)
        else:
            page.paragraph("probably stale", "yellow", label=label)
    stale = [shlex.quote(str(file)) for group in groups if not group.pids for file in group.files]
    if stale:
        page.paragraph(
            "Stale segments can hang the next run. A process in another container cannot be seen "
            "from here; if none uses them, clear them with:",
            label="  ",
        )
        lines = ["    rm --"]
        for name in stale:
            if len(lines[-1]) + len(name) + 3 > page.width:
                lines[-1:] = [f"{lines[-1]} \\", "     "]
            lines[-1] += f" {name}"
        for line in lines:
            page.line((line, "bold"))


def _pids_by_file(folder: Path) -> dict[str, set[int]]:
    """Return, by file name, the processes that have a file of ``folder`` mapped or open."""
    pids: dict[str, set[int]] = defaultdict(set)
    for process in PROCESSES.glob("[0-9]*"):
        paths = []
        with contextlib.suppress(OSError):  # It has ended, or is someone else's.
            maps = os.fsdecode((process / "maps").read_bytes()).splitlines()
            paths += [line.split(maxsplit=5)[-1] for line in maps if line]
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    paths.append(os.readlink(descriptor))
        for path in paths:
            if os.path.dirname(path) == str(folder):
                pids[os.path.basename(path)].add(int(process.name))
    return pids
