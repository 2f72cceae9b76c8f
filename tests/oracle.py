"""What the operations should compute, in NumPy's int64 and float64. It imports no jaxint8."""

import numpy as np


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * np.asarray(x, np.float64))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
}


def matmul(a, values):
    """Exact, as every partial sum is an integer below 2**53."""
    return (np.asarray(a, np.float64) @ np.asarray(values, np.float64)).astype(np.int64)


def matrix(values, scales):
    return np.asarray(values, np.float64) * np.asarray(scales, np.float64)


def int4_values(tensors, depth):
    """The integers that a file's four-bit tensors stand for, as docs/file-format.md gives them."""
    rows = np.arange(depth)
    nibbles, groups = (np.asarray(tensors[name], np.int64) for name in ("nibbles", "groups"))
    codes, group = nibbles[rows // 2] // 16 ** (rows % 2)[:, None] % 16, groups[rows // 32]
    return (codes - group // 16) * (group % 16 + 1)


def grid(x, value_range=None):
    """The step and the zero point of the 256 levels that span a range, widened to hold zero."""
    low, high = value_range or (x.min(-1, keepdims=True), x.max(-1, keepdims=True))
    low, high = np.minimum(low, 0.0), np.maximum(high, 0.0)
    step = np.maximum((high - low) / 255, 1e-300)
    return step, np.round(-low / step)


def rounded(x, value_range=None):
    """`x` on its uint8 grid."""
    x = np.asarray(x, np.float64)
    step, zero = grid(x, value_range)
    return step * np.clip(np.round(x / step), -zero, 255 - zero)


def clear_of_ties(rng, shape, value_range=None):
    """Random float32 rows that round alike in float32 and in float64."""

    def near_tie(x):
        x = x.astype(np.float64)
        return np.abs(x / grid(x, value_range)[0] % 1 - 0.5) < 1e-3

    x = rng.standard_normal(shape).astype(np.float32)
    while x.size and (ties := near_tie(x)).any():
        x[ties] = rng.standard_normal(ties.sum())
    return x


def dense(x, kernel, bias=None, input_range=None, activation=None, residual=None):
    y = rounded(x, input_range) @ kernel + (0 if bias is None else np.asarray(bias, np.float64))
    return ACTIVATIONS[activation](y) + (0 if residual is None else residual)


def log_prob(logits, targets):
    shifted = logits - logits.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, targets[..., None], -1)[..., 0]
    return picked - np.log(np.exp(shifted).sum(-1))


def top_k(logits, k):
    indices = np.argsort(-logits, -1, kind="stable")[..., :k]
    return np.take_along_axis(logits, indices, -1), indices


def _lstm_step(state, from_input, from_hidden):
    i, f, g, o = np.split(from_input + from_hidden, 4, -1)
    c = sigmoid(f) * state[0] + sigmoid(i) * np.tanh(g)
    return c, sigmoid(o) * np.tanh(c)


def _gru_step(h, from_input, project, resets_first, update_writes):
    (xr, xz, xn), (hr, hz, hn) = np.split(from_input, 3, -1), np.split(project(h), 3, -1)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    n = np.tanh(xn + (np.split(project(r * h), 3, -1)[2] if resets_first else r * hn))
    return ((1 - z) * h + z * n if update_writes else (1 - z) * n + z * h,)


def recurrence(
    x,
    input_kernel,
    hidden_kernel,
    bias=None,
    hidden_bias=None,
    *,
    initial_carry=None,
    seq_lengths=None,
    input_range=None,
    hidden_range=None,
    reverse=False,
    keep_order=False,
    mask=None,
    resets_first=False,
    update_writes=False,
):
    """`(carry, outputs)` of an LSTM or a GRU, as the kernels' shapes say, on `[B, T, K]`."""
    batch, steps, _ = x.shape
    units, columns = hidden_kernel.shape
    is_lstm = columns == 4 * units
    lengths = [steps] * batch if seq_lengths is None else seq_lengths

    def flip(rows):
        flipped = [[row[:n][::-1], row[n:][::-1]] for row, n in zip(rows, lengths, strict=True)]
        return np.stack([np.concatenate(parts) for parts in flipped])

    if initial_carry is None:
        states = [(np.zeros((batch, units)),) * (2 if is_lstm else 1)]
    else:
        states = [initial_carry if is_lstm else (initial_carry,)]

    def project(h):
        return dense(h, hidden_kernel, hidden_bias, hidden_range)

    mask = np.ones((batch, steps), bool) if mask is None else mask
    for step, runs in zip(
        *((flip(a) if reverse else a).swapaxes(0, 1) for a in (x, mask)), strict=True
    ):
        from_input, h = dense(step, input_kernel, bias, input_range), states[-1][-1]
        if is_lstm:
            state = _lstm_step(states[-1], from_input, project(h))
        else:
            state = _gru_step(h, from_input, project, resets_first, update_writes)
        states.append(np.where(runs[:, None], state, states[-1]))
    history = np.array(states)  # [1 + T, parts, B, H]
    carry = tuple(history[lengths, :, np.arange(batch)].swapaxes(0, 1))
    y = history[1:, -1].swapaxes(0, 1)
    return carry if is_lstm else carry[0], flip(y) if reverse and keep_order else y
