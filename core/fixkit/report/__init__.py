"""The report of a run: its findings, on the terminal and as JSON."""
