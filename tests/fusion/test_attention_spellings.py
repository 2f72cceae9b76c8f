"""Work on attention's scores and weights is fused, or refused with a reason."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax

import jaxint8
from jaxint8._fusion.rules import rewrite

B, H, T, D = 2, 3, 11, 4
AT = np.arange(T)
BIAS = np.sin(np.arange(H * T * T, dtype=np.float32)).reshape(H, T, T)
CAUSAL = np.tri(T, dtype=bool)
VALID = (np.array([[7], [0]]) > AT)[:, None, None]  # The second sequence is masked whole.


def by_head(g):
    return g[:, None, None]


def powers(s):
    return jnp.exp(s - s.max(-1, keepdims=True))


def masked_twice(s, mask, fill=-1e9):
    return jnp.where(mask, softmax(jnp.where(mask, s, fill)), 0)


def with_sink(s, g):
    sinks = jnp.broadcast_to(by_head(g), (B, H, T, 1))
    both = jnp.concatenate([s, sinks], -1)
    return softmax(both - both.max(-1, keepdims=True))[..., :-1]


# Each takes the scores, a traced factor for each head, and a traced mask, and gives the weights.
FUSED = {
    "a mask for each head": lambda s, g, m: jnp.einsum("...hqk,h->...hqk", softmax(s), g),
    "integers for each head": lambda s, g, m: by_head(g.astype(int)) * softmax(s) / 2,
    "hidden heads and queries": lambda s, g, m: (
        jnp.where(m[..., :1], softmax(s), 0) * by_head(g > 0)
    ),
    "hidden rows of NaN": lambda s, g, m: jnp.where(
        m.any(-1, keepdims=True), softmax(s + jnp.log(m * 1.0 + 0 * BIAS)), 0
    ),
    "a factor for each key": lambda s, g, m: softmax(s * BIAS[:, :1]) * BIAS[:, 1:2] * VALID,
    "masked again": lambda s, g, m: masked_twice(s, m),
    "masked again after a mild fill": lambda s, g, m: masked_twice(s + BIAS, m & CAUSAL, -1.0),
    "masked again by a product": lambda s, g, m: softmax(s + (1 - m) * -1e30) * m,
    "masked again by more": lambda s, g, m: masked_twice(s, CAUSAL) * VALID,
    "a mask written twice": lambda s, g, m: jnp.where(
        jnp.tri(T) == 0, 0, softmax(jnp.where(jnp.tri(T) > 0, s, -5))
    ),
    "where": lambda s, g, m: softmax(s, where=m),
    "where, after other masks": lambda s, g, m: softmax(
        jnp.where(m, s + jnp.where(CAUSAL, 0, -9.0), -1e9), where=m
    ),
    "a learned scale": lambda s, g, m: softmax(s * g[0] / by_head(jnp.exp(g))),
    "a learned scale after a bias": lambda s, g, m: softmax((s + BIAS) * by_head(g)),
    "a learned scale after a mask": lambda s, g, m: softmax(jnp.where(m, s, -1e4) / g[0]),
    "a learned scale before a cap": lambda s, g, m: softmax(-5 * jnp.tanh(by_head(g) * s)),
    "a learned scale after a cap": lambda s, g, m: softmax(
        jnp.where(m, jnp.tanh(s / 3) * by_head(g), -1e9)
    ),
    "a learned fill": lambda s, g, m: softmax(jnp.where(m, s, by_head(g))),
    "a choice of lowered scores": lambda s, g, m: softmax(
        jnp.where(CAUSAL, x := jnp.where(m, s, s - 1e9), x + 2)
    ),
    "masked by a product": lambda s, g, m: softmax(s * m - 1e10 * (1 - m)),
    "a mask within a bias": lambda s, g, m: softmax(s + (jnp.where(m, 0, -1e30) + BIAS)),
    "negated": lambda s, g, m: softmax(BIAS - jnp.where(m, -s, 3)),
    "two fills": lambda s, g, m: softmax(jnp.where(m, jnp.where(CAUSAL, s, -2.0) + BIAS, -4.0)),
    "padding, then a mask": lambda s, g, m: softmax(
        jnp.where(CAUSAL, s + jnp.where(jnp.asarray(VALID), 0, -1e30), -jnp.inf)
    ),
    "shifted twice": lambda s, g, m: softmax(s - s.max(-1, keepdims=True)),
    "a reciprocal": lambda s, g, m: (e := powers(s)) * (1 / e.sum(-1, keepdims=True)),
    "log_softmax": lambda s, g, m: jnp.exp(jax.nn.log_softmax(jnp.where(m, s, -1e9))),
    "logsumexp": lambda s, g, m: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
    "a sink": lambda s, g, m: with_sink(jnp.where(m, s, -1e9), g),
}
# With the operation that the report names, and a part of its reason.
REFUSED = {
    "dropout": (
        lambda s, g, m: jnp.where(
            jax.random.bernoulli(jax.random.key(0), 0.9, s.shape), softmax(s), 0
        ),
        ("select_n", "dropout"),
    ),
    "another mask": (
        lambda s, g, m: softmax(jnp.where(m, s, -9)) * CAUSAL,
        ("mul", "other weights"),
    ),
    "a factor for each weight": (lambda s, g, m: softmax(s) * BIAS, ("mul", "its own factor")),
    "a factor for each score": (lambda s, g, m: softmax(s * BIAS), ("mul", "each query and key")),
    "rows of NaN that are hidden": (
        lambda s, g, m: jnp.where(VALID, softmax(jnp.where(m & VALID, s, -jnp.inf)), 0),
        ("select_n", "other weights"),
    ),
    "a late cap": (lambda s, g, m: softmax(jnp.tanh(s + BIAS)), ("tanh", "follows a bias")),
    "clipped scores": (lambda s, g, m: softmax(jnp.minimum(s, 1)), ("min", "before its softmax")),
    "rectified weights": (lambda s, g, m: jnp.sqrt(softmax(s)), ("sqrt", "after its softmax")),
    "normalised scores": (
        lambda s, g, m: softmax(s / jnp.abs(s).max(-1, keepdims=True)),
        ("reduce_max", "from the scores themselves"),
    ),
    "no shift": (
        lambda s, g, m: (e := jnp.exp(s)) / e.sum(-1, keepdims=True),
        ("exp", "the largest score"),
    ),
    "a padded sum": (
        lambda s, g, m: (e := powers(s)) / (e.sum(-1, keepdims=True) + 1),
        ("div", "plain sum"),
    ),
    "logsumexp of a mask": (
        lambda s, g, m: jnp.exp(
            (x := jnp.where(m, s, -1e9)) - jax.nn.logsumexp(x, -1, keepdims=True)
        ),
        ("exp", "masked rows"),
    ),
    "over the queries": (lambda s, g, m: softmax(s, -2), ("exp", "not along the axis")),
}


def attending(weigh):
    return lambda q, k, v, g, m: weigh(q @ k.swapaxes(-1, -2), g, m) @ v


@pytest.fixture
def arrays(normal, rng):
    mask = (rng.random((B, 1, T, T)) < 0.6) & (AT != 4)[:, None]  # One query sees nothing.
    return *normal(3, B, H, T, D), np.float32([1.5, 0, -2]), mask


def nodes_of(function, *args):
    rewritten = rewrite(jax.make_jaxpr(function)(*args), jaxint8.info().backend)
    assert not rewritten.faults
    return rewritten.graph.nodes


def refusals(function, *args):
    return [(node.name, node.refusal) for node in nodes_of(function, *args) if node.leaves]


@pytest.mark.parametrize("name", FUSED)
def test_fused(check, arrays, name):
    assert check(attending(FUSED[name]), *arrays) == {"attention": 1}


@pytest.mark.parametrize("name", FUSED)
def test_fused_in_bfloat16(arrays, name):
    halves = [x.astype(jnp.bfloat16) for x in arrays[:4]]
    names = [node.name for node in nodes_of(attending(FUSED[name]), *halves, arrays[4])]
    assert "attention" in names and "exp" not in names[names.index("attention") :]


@pytest.mark.parametrize("name", REFUSED)
def test_refused(arrays, name):
    weigh, (operation, words) = REFUSED[name]
    ((found, reason),) = refusals(attending(weigh), *arrays)
    assert found == operation and words in reason


def test_weights_that_are_read_again_are_blamed(arrays):
    def attend(q, k, v, use):
        weights = softmax(q @ k.swapaxes(-1, -2))
        return weights @ v, use(weights)

    for use, operation in [(lambda w: w, "div"), (lambda w: w.argmax(-1), "argmax")]:
        ((found, reason),) = refusals(lambda *qkv, use=use: attend(*qkv, use), *arrays[:3])
        assert found == operation and "returned or used elsewhere" in reason


def test_other_work_between_products_is_not_called_attention(normal):
    x, w, experts = normal(5, 8), normal(8, 3), normal(5, 3, 8)
    assert not refusals(lambda x, w: jax.nn.elu(x @ w) @ w.T, x, w)

    def routed(x, w, experts):
        shares = softmax(x @ w)
        return jnp.einsum("te,ted->td", jnp.where(shares > 0.3, shares, 0), experts)

    assert not refusals(routed, x, w, experts)


def test_a_softmax_over_a_middle_axis_that_divides_after_the_product(check, normal):
    def attend(q, k, v):
        scores = jnp.einsum("btkgh,bskh->btskg", q, k)
        e = jnp.exp(scores - scores.max(2, keepdims=True))
        out = jnp.einsum("btskg,bskh->btkgh", e, v).reshape(B, T, -1, D)
        return out / e.sum(2).reshape(B, T, -1, 1)

    assert check(attend, normal(B, T, H, 2, D), *normal(2, B, T, H, D)) == {"attention": 1}


def test_a_mask_is_not_added_to_its_bias(arrays):
    nodes = nodes_of(attending(FUSED["a mask within a bias"]), *arrays)
    assert "add" not in [node.name for node in nodes]


def test_a_head_mask_of_ones_costs_nothing(arrays):
    ones = attending(
        lambda s, g, m: jnp.einsum("...hqk,h->...hqk", softmax(s), jnp.ones((2, H), int)[1])
    )
    (call, _) = nodes_of(ones, *arrays)
    assert len(call.inputs) == 3


@pytest.mark.filterwarnings("ignore:.*(so small|not be faster)")
def test_quantize_compares_a_call_whose_operands_the_model_does_not_compute(normal):
    def model(params, x):
        q = x @ params["kernel"]
        return softmax(q @ q.swapaxes(-1, -2) / params["temperature"]) @ q

    params = {"kernel": normal(32, 32) / 6, "temperature": np.float32([4])}
    options = {"tolerance": None, "remedies": False}
    report = jaxint8.report(jaxint8.quantize(model, params, data=normal(32, T, 32), **options)[0])
    assert report.fused["attention"] == 1 and not report.fusion_left_out
