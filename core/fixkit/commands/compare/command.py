"""The runs of a comparison, in their order."""

import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

from fixkit.commands.run.environment import WATCHED_VARIABLE, variables_for
from fixkit.commands.run.launcher import with_interpreter
from fixkit.common.text import plural
from fixkit.errors import FixkitError


def run_compare(command: Sequence[str], steps: int, config: Path | None) -> int:
    """Compare, print, and return the exit code."""
    if sys.platform == "win32":
        raise FixkitError("fixkit compare does not work on Windows. Run it under WSL.")
    try:
        return _compare(with_interpreter(command), steps, config)
    except FixkitError:
        raise
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:  # Python would exit with 1, which says that the results differ.
        traceback.print_exc()
        raise FixkitError("fixkit compare failed, so it cannot tell.") from error


def _compare(command: Sequence[str], steps: int, config: Path | None) -> int:
    from fixkit.commands.compare.output import print_comparison
    from fixkit.commands.compare.processes import Interrupted, Outcome, run_once
    from fixkit.commands.compare.records import Plan
    from fixkit.commands.compare.verdict import EXIT_CODES, judge, judge_repeat

    env = {"PYTHONHASHSEED": "0", **os.environ, **variables_for(config), "WANDB_MODE": "disabled"}
    env["PYTHONUNBUFFERED"] = "1"  # A process that is killed flushes nothing.

    def run(label: str, *, is_baseline: bool) -> Outcome:
        print(f"fixkit: running {plural(steps, 'step')} {label}", file=sys.stderr, flush=True)
        own = {**env, WATCHED_VARIABLE: ""} if is_baseline else env
        with tempfile.TemporaryDirectory(prefix="fixkit-compare-") as folder:
            return run_once(command, own, Path(folder), Plan(steps, is_baseline))

    try:
        without = run("without fixkit", is_baseline=True)
        fixed = run("with fixkit", is_baseline=False)
        verdict = judge(without, fixed)
        if EXIT_CODES[verdict.kind] == 1:
            again = run("without fixkit again, to see whether it repeats", is_baseline=True)
            verdict = judge_repeat(without, again) or verdict
    except Interrupted as interrupted:
        print("fixkit: interrupted. The command was ended.", file=sys.stderr)
        return 128 + int(interrupted.args[0])
    print_comparison(without, fixed, verdict)
    return EXIT_CODES[verdict.kind]
