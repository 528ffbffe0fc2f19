"""The entry module. It loads in every process, so it imports no framework."""
