"""Each fix, copied into a package of its own, works with nothing of fixkit around it."""

import ast
import re
import sys

import pytest

from tests.processes import ROOT, run

CORE = ROOT / "core" / "fixkit"
FIXES = ("init", "tokenizer", "precision", "loss", "collate", "health")
SHARED = [
    *(CORE / "common").glob("*.py"),
    *(CORE / name for name in ("errors.py", "faults.py", "steps.py")),
    *(CORE / "report" / name for name in ("finding.py", "policy.py")),
]
NEEDS_TRITON = "fixes/loss/chunked/triton_kernels.py"  # Imported only for tensors on a GPU.

USES = """
import importlib, pkgutil, sys

for name in ("fixkit", "pluggy", "pydantic", "rich", "typer", "wrapt", "yaml", "transformers"):
    sys.modules[name] = None  # Importing it raises.

import torch
from torch import nn
from torch.testing import assert_close

for fix in sys.argv[1:]:
    package = importlib.import_module(f"only_{fix}")
    for module in pkgutil.walk_packages(package.__path__, f"only_{fix}."):
        importlib.import_module(module.name)

from only_collate.fixes.collate.collator import Collator
from only_init.fixes.init.load import load_weights
from only_loss.fixes.loss.functional import linear_cross_entropy
from only_precision.fixes.precision.upcast import upcast_trainable

saved, model = nn.Linear(4, 9, bias=False), nn.Linear(4, 9, bias=False, device="meta")
load_weights(model, saved.state_dict())
hidden, labels = torch.randn(5, 4), torch.arange(5)
linear_cross_entropy(hidden, model.weight, labels, chunk_tokens=2).backward()
nn.functional.cross_entropy(saved(hidden), labels).backward()
assert_close(model.weight.grad, saved.weight.grad)
upcast_trainable(model.half())
assert model.weight.dtype == torch.float32
assert Collator()([{"labels": [5, 6]}, {"labels": [7]}])["labels"].tolist() == [[5, 6], [7, -100]]
print("lifted")
"""


def working_part(fix):
    folder = CORE / "fixes" / fix
    glue = (folder / "plugin.py", folder / "config.py")
    return [CORE / "fixes/__init__.py", *({*folder.rglob("*.py")} - {*glue}), *SHARED]


@pytest.mark.parametrize("fix", FIXES)
def test_it_imports_only_torch_numpy_the_standard_library_and_itself(fix):
    for file in working_part(fix):
        allowed = {"torch", "numpy", "fixkit", *sys.stdlib_module_names}
        allowed |= {"triton"} if file == CORE / NEEDS_TRITON else set()
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                assert {name.partition(".")[0] for name in names} <= allowed, file


@pytest.mark.slow
def test_it_runs_under_another_name_without_pluggy(tmp_path):
    for fix in FIXES:
        for file in working_part(fix):
            copy = tmp_path / f"only_{fix}" / file.relative_to(CORE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(
                re.sub(r"\b(from|import) fixkit\b", rf"\1 only_{fix}", file.read_text())
            )
        (tmp_path / f"only_{fix}" / "__init__.py").touch()
    assert run(sys.executable, "-c", USES, *FIXES).stdout == "lifted\n"
