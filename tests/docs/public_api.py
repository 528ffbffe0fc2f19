"""Lists the public API, a line for each thing that a program can depend on.

``python -m tests.docs.public_api`` adds the new lines to the record. It removes none.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer.main

import fixkit
from fixkit import hookspecs
from fixkit.commands.cli import app

RECORD = Path(__file__).parents[1] / "manual" / "public_api.txt"
MODULES = ("fixkit", "fixkit.adapting", "fixkit.testing")
# These import their frameworks, which do not install together. Their own tests call them.
BY_NAME = ("fixkit_composer.FixKit", "fixkit_lightning.FixKit", "fixkit_ludwig.load")


def settings():
    """Return the default of each config key."""
    sections = fixkit.Config().model_dump()
    top = {key: sections.pop(key) for key in ("mode", "strict")}
    return top | {f"{name}.{key}": v for name, each in sections.items() for key, v in each.items()}


def hooks():
    return {name: hook for name, hook in vars(hookspecs).items() if name.startswith("fixkit_")}


def commands():
    return typer.main.get_command(app).commands


def lines():
    found = [f"config {key} = {default!r}" for key, default in settings().items()]
    for name, hook in hooks().items():
        found += [
            f"hook {name}",
            *(f"hook {name}({p})" for p in inspect.signature(hook).parameters),
        ]
    for name, command in commands().items():
        found += [f"command {name} {flag}" for each in command.params for flag in each.opts]
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found += _described(f"{module.__name__}.{name}", getattr(module, name))
    for dotted in BY_NAME:
        package, name = dotted.split(".")
        found += [dotted] * (name in importlib.import_module(package).__all__)
    return sorted({re.sub(r" at 0x\w+", "", line) for line in found})


def _described(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    elif inspect.isclass(value) and value.__module__.startswith("fixkit"):
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for base in (base for base in value.__mro__ if base.__module__.startswith("fixkit")):
            for member in vars(base):
                if member == "__init__":
                    yield from _parameters(name, value.__init__)
                elif not member.startswith(("_", "test_", "model_")):
                    yield from _described(f"{name}.{member}", getattr(value, member, None))


def _parameters(name, function):
    """A new optional parameter adds a line. A moved, renamed or newly required one changes one."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters):
        where = "keyword" if each.kind is each.KEYWORD_ONLY else place
        yield f"{name}({where}: {each.replace(annotation=each.empty)})"
    open_ended = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = sum(p.default is p.empty and p.kind not in open_ended for p in parameters)
    yield f"{name} requires {required}"


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded, *lines()})))
