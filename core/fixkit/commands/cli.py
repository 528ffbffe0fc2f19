"""The ``fixkit`` command."""

# typer 0.12, which Ludwig 0.10 asks for, does not know `X | None`.
# ruff: noqa: UP045

import sys
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

import fixkit
from fixkit.commands.plan.options import OPTIMIZERS, PRECISIONS, Fixes, Setup, parse_size
from fixkit.common.text import printable
from fixkit.errors import FixkitError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_MODEL_HELP = "A hub id, a folder or a config.json. No weights are read."
_Command = Annotated[
    list[str], typer.Argument(metavar="COMMAND...", help="For example: python train.py")
]
_ConfigFile = Annotated[
    Optional[Path],
    typer.Option(metavar="FILE", help="A YAML, TOML or JSON config.", readable=False),
]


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


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: _Command,
    config: _ConfigFile = None,
    mode: Annotated[
        Optional[str], _option("NAME", "fix, exact or observe. It outranks any config.")
    ] = None,
    strict: Annotated[
        Optional[bool],
        typer.Option("--strict/--no-strict", help="Whether a warning stops the run."),
    ] = None,
) -> None:
    """Run a command with fixkit on, in it and in the Python processes that it starts."""
    from fixkit.commands.run.launcher import launch

    launch(command, config, mode, strict)


@app.command(context_settings={"allow_interspersed_args": False})
def compare(
    command: _Command,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Optimizer steps in a run.")] = 5,
    config: _ConfigFile = None,
) -> None:
    """Run a command for a few steps without and with fixkit, and compare the results.

    Exits with 0 if they agree, 1 if they differ, and 2 if it cannot tell.
    """
    from fixkit.commands.compare.command import run_compare

    raise typer.Exit(run_compare(command, steps, config))


@app.command()
def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    batch: Annotated[int, _option("N", "Samples in a microbatch on one device.")] = Setup.batch,
    length: Annotated[int, _option("N", "Tokens in a sample.")] = Setup.length,
    accumulation: Annotated[int, _option("N", "Gradient accumulation steps.")] = Setup.accumulation,
    precision: Annotated[str, _option("NAME", f"{', '.join(PRECISIONS)}.")] = Setup.precision,
    optimizer: Annotated[str, _option("NAME", f"{', '.join(OPTIMIZERS)}.")] = Setup.optimizer,
    lora: Annotated[Optional[int], _option("RANK", "Train only LoRA adapters.")] = None,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="Recompute each block's activations.")
    ] = False,
    teacher: Annotated[Optional[str], _option("MODEL", "A model to distil from.")] = None,
    devices: Annotated[int, _option("N", "The number of devices.")] = Setup.devices,
    memory: Annotated[str, _option("SIZE", "The size of each device.")] = "80GB",
    sharding: Annotated[str, _option("NAME", "ddp or fsdp, on several devices.")] = Setup.sharding,
    device: Annotated[str, _option("NAME", "cuda or cpu.")] = Setup.device,
    config: _ConfigFile = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Say whether a run fits in memory, and if not, what would."""
    from fixkit.commands.meta_model import quietly
    from fixkit.config.load import load_config
    from fixkit.plugins import load_plugins

    setup = Setup(
        model=model,
        batch=batch,
        length=length,
        accumulation=accumulation,
        precision=precision.lower(),
        optimizer=optimizer.lower().replace("_", "-"),
        lora=lora,
        checkpointing=checkpointing,
        teacher=teacher,
        device=device.lower(),
        devices=devices,
        memory=parse_size(memory),
        sharding=sharding.lower(),
        fixes=Fixes.of(load_config(config)),
    )
    with quietly():
        from fixkit.commands.plan.output import make_plan, print_plan

        result = make_plan(load_plugins(), setup)
    print(result.to_json()) if json else print_plan(result)


@app.command()
def doctor(
    model: Annotated[Optional[str], typer.Argument(metavar="[MODEL]", help=_MODEL_HELP)] = None,
    config: _ConfigFile = None,
    data: Annotated[
        Optional[Path],
        typer.Option(metavar="FILE", help="Check a JSON, JSONL or CSV file.", readable=False),
    ] = None,
) -> None:
    """Check the installation, the config and your data, and show what the fixes would do."""
    from fixkit.commands.doctor.environment import run_doctor

    if not run_doctor(model, config, data):
        raise typer.Exit(1)


@app.command()
def selftest(
    device: Annotated[
        Optional[str], _option("NAME", "Such as cpu or cuda:1. By default the first GPU, if any.")
    ] = None,
    timing: Annotated[
        bool, typer.Option("--timing/--no-timing", help="Whether to time the loss too.")
    ] = True,
) -> None:
    """Check the fixes against their references on this machine, and time the loss.

    Exits with 1 if a result is wrong.
    """
    from fixkit.commands.selftest.command import run_selftest

    if not run_selftest(device, timed=timing):
        raise typer.Exit(1)


def main() -> None:
    """Run the command line. An error of ours is one message and exit code 2, with no traceback."""
    try:
        app(prog_name="fixkit")
    except FixkitError as error:
        print(f"fixkit: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
