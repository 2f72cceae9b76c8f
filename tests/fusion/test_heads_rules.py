import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxint8
from jaxint8 import ops


def at(table, targets, **options):
    return jnp.take_along_axis(table, targets[..., None], -1, **options)[..., 0]


HEADS = {
    "log_softmax": ("log_prob", lambda y, t: at(jax.nn.log_softmax(y), t)),
    "clipped": ("log_prob", lambda y, t: at(jax.nn.log_softmax(y), t, mode="clip")),
    "flattened": ("log_prob", lambda y, t: at(jax.nn.log_softmax(y.reshape(-1, 300)), t.ravel())),
    "optax": ("log_prob", optax.softmax_cross_entropy_with_integer_labels),
    "logsumexp": ("log_prob", lambda y, t: at(y, t) - jax.nn.logsumexp(y, -1)),
    "subtracted": ("log_prob", lambda y, t: at(y - jax.nn.logsumexp(y, -1, keepdims=True), t)),
    "one hot": ("log_prob", lambda y, t: (jax.nn.one_hot(t, 300) * jax.nn.log_softmax(y)).sum(-1)),
    "one sum": ("log_prob", lambda y, t: (jax.nn.log_softmax(y) * jax.nn.one_hot(t, 300)).sum()),
    "argmax": ("top_k", lambda y, t: y.argmax(-1)),
    "top_k": ("top_k", lambda y, t: jax.lax.top_k(y, 5)),
    # Near misses.
    "smoothed": (None, lambda y, t: ((jax.nn.one_hot(t, 300) + 0.1) * jax.nn.log_softmax(y)).sum()),
    "another fill": (None, lambda y, t: at(jax.nn.log_softmax(y), t, fill_value=0.0)),
    "softmax over time": (None, lambda y, t: at(jax.nn.log_softmax(y, 1), t)),
    "argmax over time": (None, lambda y, t: y.argmax(1)),
    "logits too": (None, lambda y, t: (at(jax.nn.log_softmax(y), t), y)),
    "other logits": (None, lambda y, t: at(y, t) - jax.nn.logsumexp(y[::-1], -1)),
    "reshaped columns": (None, lambda y, t: y.reshape(-1, 150).argmax(-1)),
}


@pytest.mark.parametrize("batch", [(3, 4), (1, 2)])
@pytest.mark.parametrize("name", HEADS)
def test_heads(check, normal, rng, name, batch):
    kind, head = HEADS[name]
    weights, bias = ops.quantize_weights(normal(24, 300)), normal(300)
    targets = rng.integers(0, 300, batch, np.int32)
    targets[0, :2] = -1, 300
    made = check(lambda x, t: head(ops.dense(x, weights, bias), t), normal(*batch, 24), targets)
    assert made == {kind: 1} if kind else made.keys() <= {"dense", "program"}


def capped(y):
    return 3 * jnp.tanh(y / 3)


ALLOWED = np.arange(300) % 3 > 0
# Each takes logits of [3, 4, 300], a number, and a position in each sequence.
ADJUSTED = {
    "a vocabulary without its padding": lambda y, n, at: y[..., :290],
    "a range of tokens": lambda y, n, at: (y + ALLOWED)[..., 5:][..., 255:280] * n,
    "the last position": lambda y, n, at: capped(y)[:, -1] / 0.7,
    "a traced position": lambda y, n, at: jax.lax.dynamic_index_in_dim(y, at[0], 1) / n,
    "each sequence's end": lambda y, n, at: (y / (at[:, None, None] - n))[jnp.arange(3), at],
    "filled rows": lambda y, n, at: jnp.take_along_axis(y, at[:, None, None] + 1, 1),
    "time first": lambda y, n, at: (y * at[:, None, None]).swapaxes(0, 1)[::2] + 1,
    "banned tokens": lambda y, n, at: jnp.where(ALLOWED, n - y, -jnp.inf),
    "ties from clipping": lambda y, n, at: jnp.minimum(y * n, 1),
    "ties from rounding": lambda y, n, at: (y * n + 500).astype(jnp.bfloat16).astype("f"),
}


def reduced(logits):
    targets = jnp.arange(logits[..., 0].size).reshape(logits.shape[:-1]) * 2
    return {
        "argmax": lambda: logits.argmax(-1),
        "top_k": lambda: jax.lax.top_k(logits, 5),
        "log_prob": lambda: at(jax.nn.log_softmax(logits), targets),
    }


@pytest.mark.parametrize("name", ADJUSTED)
def test_adjusted_logits(calls, agrees, normal, name):
    kernel, x, ends = normal(24, 300), normal(3, 4, 24), np.int32([3, 0, 2])
    kernel[:, 150:] = kernel[:, :150]
    weights = ops.quantize_weights(kernel)

    def heads(x, number, ends):
        return [
            reduced(ADJUSTED[name](ops.dense(x, weights), number, ends))[kind]()
            for kind in ("argmax", "top_k", "log_prob")
        ]

    made = calls(jaxint8.fuse(heads), x, 1.0, ends)
    assert {kind.removeprefix("adjusted_"): n for kind, n in made.items()} == {
        "top_k": 2,
        "log_prob": 1,
    }
    fused, unfused = jax.jit(jaxint8.fuse(heads)), jax.jit(heads)
    for number in (0.5, -2.0):
        agrees(fused, unfused, (x, number, ends))


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("log_prob", lambda y, t: at(jax.nn.log_softmax(y)[:, :-1], t[:, 1:])),
        ("adjusted_log_prob", lambda y, t: at(jax.nn.log_softmax(y.astype(jnp.bfloat16)), t)),
        (
            "adjusted_log_prob",
            lambda y, t: optax.softmax_cross_entropy_with_integer_labels(
                capped(y)[:, 1:], t[:, 1:]
            ),
        ),
        (None, lambda y, t: at(jax.nn.log_softmax(y)[..., :200], t)),
        (None, lambda y, t: at(jax.nn.log_softmax(y), y.argmin(-1))),
        (None, lambda y, t: y[..., ::2].argmax(-1)),
        (None, lambda y, t: y[..., ::-1].argmax(-1)),
        (None, lambda y, t: (y / y.sum(-1, keepdims=True)).argmax(-1)),
        (None, lambda y, t: (y * y).argmax(-1)),
    ],
)
def test_heads_of_selected_logits(check, normal, rng, kind, head):
    weights, targets = ops.quantize_weights(normal(24, 300)), rng.integers(0, 200, (3, 4), np.int32)
    made = check(
        lambda x, t: head(ops.dense(x, weights), t), normal(3, 4, 24), targets, tolerance=0.01
    )
    assert made == {kind: 1} if kind else made.keys() <= {"dense", "program"}
