"""The health check: verifies in the first optimizer steps that the model is learning."""
