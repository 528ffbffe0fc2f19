"""Settings: their schema, where they come from, and how their files are read."""
