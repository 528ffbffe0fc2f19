"""Loads weights into models that were built on the meta device, and checks that they have them."""
