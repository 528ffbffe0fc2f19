"""Deferred logits: a tensor subclass that holds the head's inputs instead of its result.

``install`` hooks the head, or the ``candidates`` for it. ``intercept`` catches its ``projection``,
also on ``slices``; ``weight_watch`` catches one outside any layer. ``linear`` returns a
``DeferredLogits`` (``tensor``), which treats an operation in one of four ways:

- One that keeps the vocabulary axis is added to an expression (``record``, ``expression``). This
  happens below autograd, so torch builds its usual graph over tensors that have no data.
- One that removes the axis (``reductions``, ``losses``) runs the expression in chunks
  (``evaluate``), fused if it is a known loss (``patterns``). Its gradient goes straight to the
  head's inputs (``head``), and the usual graph carries None.
- A view of a few tokens gets real memory (``small_views``).
- Any other materializes the logits (``storage``), and its gradient takes the usual graph.

Logits that outlive a backward pass let go of the weight before it is updated (``after_backward``).
DeepSpeed's hooks are dealt with in ``deepspeed``.

Imports go one way: ``install`` > ``weight_watch`` > ``intercept`` > ``tracing``, ``linear`` >
``tensor`` > ``losses`` > ``reductions``, ``record`` > ``evaluate``, ``patterns`` >
``full_gradient`` > ``placeholder``, ``after_backward`` > ``storage`` > ``expression``,
``small_views`` > ``head`` > ``reporting``, ``deepspeed``.
"""
