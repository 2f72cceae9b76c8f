import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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
