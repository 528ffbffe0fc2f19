"""The checks that every adapter must pass, written once.

An adapter's tests subclass ``suite.Suite`` under a name that starts with ``Test``, and give it one
method, ``train(job) -> Outcome``, which runs the real framework (see ``job.py``). Where users write
their own step and collator, they subclass ``suite.OpenSuite``, which adds checks of those.

``ranks.py`` has the checks for two ranks. An adapter calls them inside a launch of its own.
"""
