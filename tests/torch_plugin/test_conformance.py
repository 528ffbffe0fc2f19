import pytest
import torch

from fixkit import FixkitError
from fixkit.testing import OpenSuite
from tests.torch_plugin import driver


class TestLoop(OpenSuite):
    train = staticmethod(driver.train)

    def test_an_orphaned_optimizer_stops_the_run(self):
        """Only its parameters tie an optimizer to a plain loop's model, so it has had them once."""
        with driver.enabled({}):
            model = driver.LM()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model.load_state_dict(driver.LM(seed=1).state_dict(), assign=True)
            with pytest.raises(FixkitError, match="no longer the model's"):
                driver.fit(model, optimizer)
