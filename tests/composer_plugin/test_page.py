"""The code of docs/composer.md."""

import functools

from composer import Trainer

import fixkit_composer
from fixkit.testing import samples
from tests.composer_plugin import driver
from tests.pages import blocks, run_block


def test_every_block_runs():
    assert len(blocks("composer.md", "python")) == 2
    names = run_block(
        "composer.md",
        0,
        fixkit_composer=fixkit_composer,
        Trainer=functools.partial(Trainer, device="cpu", progress_bar=False),
        model=driver.wrap(samples.llama()),
        loader=driver.loader(samples.rows(ragged=True), samples.stack, 4),
    )
    assert ("collate", "fixed") in {(f.fix, f.status) for f in names["fixes"].report.findings}
    run_block("composer.md", 1, FixKit=fixkit_composer.FixKit)
