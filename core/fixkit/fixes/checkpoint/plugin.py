"""The hooks of the checkpoint fix."""
