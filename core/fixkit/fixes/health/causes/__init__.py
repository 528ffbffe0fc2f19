"""Finds the cause of an error in the variables of the calls that it left.

Each function returns a finding only if those values show the cause. An error's text only says
where to look.
"""
