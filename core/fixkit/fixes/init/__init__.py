"""Weights that reach a model built on the meta device."""
