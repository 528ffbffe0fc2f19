"""The tutorial's fix, run by each framework's conformance tests."""

import pytest
import torch

from fixkit import FixkitError
from fixkit.testing import Job, assert_same_weights, plain_loop, samples


class ThirdPartyChecks:
    def test_an_installed_fix_has_its_section_its_effect_and_its_line(self, tutorial):
        config = {"report": False, "freeze": {"pattern": "*.mlp.*"}}
        outcome, frozen = self.train(Job(config)), samples.llama()
        mlp = frozen.model.layers[0].mlp.requires_grad_(False)
        assert_same_weights(outcome, plain_loop(Job(model=frozen)))
        assert torch.equal(outcome.weights["model.layers.0.mlp.up_proj.weight"], mlp.up_proj.weight)
        assert outcome.statuses("freeze") == {"fixed"}
        assert not outcome.messages("warning")

    def test_an_installed_fix_can_stop_the_run(self, tutorial):
        with pytest.raises(FixkitError, match="No parameter matches"):
            self.train(Job({"report": False, "freeze": {"pattern": "nothing"}}))
