"""A fix that freezes the parameters whose names match a pattern."""

from fnmatch import fnmatchcase

import fixkit


class FreezeConfig(fixkit.Section):
    pattern: str | None = None


@fixkit.hookimpl
def fixkit_add_config() -> dict[str, type[fixkit.Section]]:
    return {"freeze": FreezeConfig}


@fixkit.hookimpl
def fixkit_fix_model(run: "fixkit.Run") -> None:
    settings = run.config.freeze
    if run.name:  # A companion, such as a teacher.
        return
    if not settings.enabled or settings.pattern is None:
        run.report.add(fixkit.Finding("freeze", "not_needed", "Nothing is to be frozen."))
        return
    found = [p for name, p in run.model.named_parameters() if fnmatchcase(name, settings.pattern)]
    if not found:
        raise fixkit.FixkitError(
            f"No parameter matches {settings.pattern!r}. Check freeze.pattern."
        )
    for parameter in found:
        parameter.requires_grad = False
    seen = f"Tensors that match {settings.pattern!r}: {len(found)}."
    run.report.add(fixkit.Finding("freeze", "fixed", seen, "Froze them.", "freeze.pattern"))
