"""The checks, by subject. ``fixkit.testing.Suite`` and ``OpenSuite`` gather them."""
