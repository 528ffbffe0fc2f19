"""The chunk ops as Triton kernels: one program a token, in fp32, the gradient written in place.

The formulas are those of ``CrossEntropyOp`` and ``KLDivOp``. ``DIRECTION`` is 0 for forward, 1 for
reverse and 2 for Jensen-Shannon. Each op has a kernel for whole tokens, which also writes their
statistics, and one that turns a block of the vocabulary into its gradient, given those.
"""

import triton
import triton.language as tl


@triton.jit
def _load(
    token_logits: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Return a block of transformed logits, -1e30 past ``width``, and the tanh's derivative."""
    inside = columns < width
    z = tl.load(token_logits + columns, mask=inside, other=0.0).to(tl.float32) * inner
    tanh_grad = 1.0
    if CAPPED:
        # Near zero, tanh from exp cancels to a few digits, and the cap would magnify the loss.
        square = z * z
        series = z * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
        decay = tl.exp(-2 * tl.abs(z))
        ratio = (1 - decay) / (1 + decay)
        tanh = tl.where(square < 0.03, series, tl.where(z < 0, -ratio, ratio))
        tanh_grad = 1 - tanh * tanh
        z = cap * tanh
    return tl.where(inside & ~(z < -1e30), z, -1e30), tanh_grad


@triton.jit
def _top_and_log_total(
    token_logits: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Return the token's largest logit, and the log-sum-exp of the logits less that one."""
    top = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        z, _ = _load(token_logits, start + tl.arange(0, BLOCK), width, inner, cap, CAPPED)
        new_top = tl.maximum(top, tl.max(z, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top), 0)
        top = new_top
    return top, tl.log(total)


@triton.jit
def _below_top(z: tl.tensor, top: tl.tensor) -> tl.tensor:
    """A logit that is computed again, by a matmul of another shape, may be rounded upwards."""
    return tl.where(z > top, 0.0, z - top)


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    grad_output: tl.tensor,
    losses: tl.tensor,
    statistics: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    cap: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    CAPPED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    token_logits = logits + index * stride
    label = tl.load(labels + index)
    label_weight = 1.0
    mean_weight = 1.0
    if WEIGHTED:
        label_weight = tl.load(weights + label)
        mean_weight = tl.load(weights + width)  # It follows the classes' own.
    on_label = (1 - smoothing) * label_weight
    top, log_total = _top_and_log_total(token_logits, width, inner, cap, CAPPED, BLOCK)
    lse = top + log_total
    mass = on_label + smoothing * mean_weight + 2 * z_loss * label_weight * lse
    if BACKWARD:
        gain = tl.load(grad_output + index) * inner * cap

    terms = tl.zeros((BLOCK,), tl.float32)
    at_label = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        z, tanh_grad = _load(token_logits, columns, width, inner, cap, CAPPED)
        log_q = z - top - log_total
        label_probs = tl.where(columns == label, on_label, 0.0)
        if SMOOTHED:
            uniform = tl.where(inside, smoothing / width, 0.0)
            if WEIGHTED:
                uniform *= tl.load(weights + columns, mask=inside, other=0.0)
            label_probs += uniform
        terms -= label_probs * log_q
        grad = (mass * tl.exp(log_q) - label_probs) * tanh_grad
        at_label += tl.where(columns == label, grad, 0.0)
        if BACKWARD:
            tl.store(token_logits + columns, (grad * gain).to(logits.dtype.element_ty), mask=inside)
    tl.store(losses + index, tl.sum(terms, 0) + z_loss * label_weight * lse * lse)
    tl.store(statistics + 3 * index, top)
    tl.store(statistics + 3 * index + 1, mass * tl.exp(-log_total))
    tl.store(statistics + 3 * index + 2, tl.sum(at_label, 0))


@triton.jit
def cross_entropy_block_kernel(
    logits: tl.tensor,
    weights: tl.tensor,
    grad_output: tl.tensor,
    statistics: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    cap: tl.tensor,
    uniform: tl.tensor,
    CAPPED: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    token_logits = logits + index * stride
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z, tanh_grad = _load(token_logits, columns, width, inner, cap, CAPPED)
    softmax = tl.exp(_below_top(z, tl.load(statistics + 3 * index)))
    smoothed = uniform
    if WEIGHTED:
        smoothed = uniform * tl.load(weights + columns, mask=columns < width, other=0.0)
    gain = tl.load(grad_output + index) * inner * cap
    grad = (softmax * tl.load(statistics + 3 * index + 1) - smoothed) * gain * tanh_grad
    tl.store(token_logits + columns, grad.to(logits.dtype.element_ty), mask=columns < width)


@triton.jit
def _log_mixture(log_p: tl.tensor, log_q: tl.tensor, beta: tl.tensor) -> tl.tensor:
    top = tl.maximum(log_p, log_q)
    return top + tl.log(beta * tl.exp(log_p - top) + (1 - beta) * tl.exp(log_q - top))


@triton.jit
def kl_div_kernel(
    logits: tl.tensor,
    teacher_logits: tl.tensor,
    grad_output: tl.tensor,
    losses: tl.tensor,
    statistics: tl.tensor,
    stride: tl.tensor,
    teacher_stride: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    cap: tl.tensor,
    teacher_inner: tl.tensor,
    teacher_cap: tl.tensor,
    beta: tl.tensor,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    DIRECTION: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    token_logits = logits + index * stride
    teacher_token_logits = teacher_logits + index * teacher_stride
    q_top, q_log_total = _top_and_log_total(token_logits, width, inner, cap, CAPPED, BLOCK)
    p_top, p_log_total = _top_and_log_total(
        teacher_token_logits, width, teacher_inner, teacher_cap, TEACHER_CAPPED, BLOCK
    )
    if BACKWARD:
        gain = tl.load(grad_output + index) * inner * cap
        if DIRECTION == 2:
            gain *= 1 - beta

    # The forward gradient, q - p, is written in the pass that sums the loss. The other two hold
    # the sum over the student's side, and so take a second pass.
    teacher_side = tl.zeros((BLOCK,), tl.float32)
    student_side = tl.zeros((BLOCK,), tl.float32)
    for sweep in tl.static_range(2 if BACKWARD and DIRECTION != 0 else 1):
        student_sum = tl.sum(student_side, 0)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            z, tanh_grad = _load(token_logits, columns, width, inner, cap, CAPPED)
            t, _ = _load(
                teacher_token_logits, columns, width, teacher_inner, teacher_cap, TEACHER_CAPPED
            )
            log_q = z - q_top - q_log_total
            log_p = t - p_top - p_log_total
            if DIRECTION == 0:
                log_other = log_q
            elif DIRECTION == 1:
                log_other = log_p
            else:
                log_other = _log_mixture(log_p, log_q, beta)
            q = tl.exp(log_q)
            p = tl.exp(log_p)
            if sweep == 0:
                teacher_side += p * (log_p - log_other)
                student_side += q * (log_q - log_other)
            if BACKWARD and (DIRECTION == 0 or sweep == 1):
                grad = q - p if DIRECTION == 0 else q * (log_q - log_other - student_sum)
                grad = (grad * gain * tanh_grad).to(logits.dtype.element_ty)
                tl.store(token_logits + columns, grad, mask=columns < width)

    if DIRECTION == 2:
        loss = beta * tl.sum(teacher_side, 0) + (1 - beta) * tl.sum(student_side, 0)
    else:
        loss = tl.sum(teacher_side + student_side, 0)
    tl.store(losses + index, loss)
    tl.store(statistics + 5 * index, q_top)
    tl.store(statistics + 5 * index + 1, q_log_total)
    tl.store(statistics + 5 * index + 2, p_top)
    tl.store(statistics + 5 * index + 3, p_log_total)
    tl.store(statistics + 5 * index + 4, tl.sum(student_side, 0))


@triton.jit
def kl_div_block_kernel(
    logits: tl.tensor,
    teacher_logits: tl.tensor,
    grad_output: tl.tensor,
    statistics: tl.tensor,
    stride: tl.tensor,
    teacher_stride: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    cap: tl.tensor,
    teacher_inner: tl.tensor,
    teacher_cap: tl.tensor,
    beta: tl.tensor,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    DIRECTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    token_logits = logits + index * stride
    teacher_token_logits = teacher_logits + index * teacher_stride
    own = statistics + 5 * index
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z, tanh_grad = _load(token_logits, columns, width, inner, cap, CAPPED)
    t, _ = _load(teacher_token_logits, columns, width, teacher_inner, teacher_cap, TEACHER_CAPPED)
    log_q = _below_top(z, tl.load(own)) - tl.load(own + 1)
    log_p = _below_top(t, tl.load(own + 2)) - tl.load(own + 3)
    if DIRECTION == 0:
        grad = tl.exp(log_q) - tl.exp(log_p)
    elif DIRECTION == 1:
        grad = tl.exp(log_q) * (log_q - log_p - tl.load(own + 4))
    else:
        log_m = _log_mixture(log_p, log_q, beta)
        grad = (1 - beta) * tl.exp(log_q) * (log_q - log_m - tl.load(own + 4))
    grad *= tl.load(grad_output + index) * inner * cap * tanh_grad
    tl.store(token_logits + columns, grad.to(logits.dtype.element_ty), mask=columns < width)
