"""The ``fixkit`` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import fixkit
from fixkit.errors import FixkitError
from fixkit.render import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fixkit {fixkit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fixes for the five failures that cost language-model fine-tuners days."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="For example: python train.py")
    ],
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A YAML, TOML or JSON config.", readable=False),
    ] = None,
) -> None:
    """Run a command with fixkit on, in it and in the Python processes that it starts."""
    from fixkit.launch.launcher import launch

    launch(command, config)


def main() -> None:
    """Run the command line. An error of ours is one message and exit code 2, with no traceback."""
    try:
        app(prog_name="fixkit")
    except FixkitError as error:
        print(f"fixkit: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
