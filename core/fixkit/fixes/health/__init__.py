"""The health check: in the first steps, establishes that training trains."""
