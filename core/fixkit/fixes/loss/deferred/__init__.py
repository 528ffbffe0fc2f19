"""Deferred logits: a tensor that holds the head's inputs instead of its result.

``attach`` makes the head return a placeholder (``tensor``). Operations on it go three ways:

- Those that keep the vocabulary axis are noted (``record``) as an expression (``nodes``). This
  happens below autograd, so torch builds its usual graph over the placeholders.
- Those that remove the axis (``reductions``, ``losses``) run the expression in chunks (``program``,
  ``forms``). Their gradient goes straight to the head's inputs, and the usual graph carries None.
- Any other gets the real values (``values``), and its gradient takes the usual graph.
"""
