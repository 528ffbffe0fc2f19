"""Guards for the tests of samples that will not stack."""

from torch.utils.data import DataLoader

import fixkit
from tests.core.collate.helpers import Bag


def rescuing(collate_fn, config=None, *, model=None, apart=True, **facts):
    """Return the guard of a loader that can run samples apart, or cannot, and the report."""
    session = fixkit.Session({"report": False, **(config or {})})
    loader = DataLoader([], collate_fn=collate_fn)
    session.wrap_loader(session.describe(model or Bag(), **facts), loader, runs_apart=apart)
    return loader.collate_fn, session.report


def outcomes(report):
    return {(f.status, f.effect, f.setting) for f in report.findings if f.status != "not_needed"}
