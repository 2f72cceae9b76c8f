"""What `quantize` decided about a model's fusion follows that model, and reaches no other code."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxint8
from jaxint8._fusion import attention
from jaxint8._fusion.fuse import call_fused
from jaxint8._fusion.precision import Permits, left_out_of
from jaxint8._guard import attention as guard
from jaxint8._models.record import Record

pytestmark = pytest.mark.filterwarnings("ignore:.*(so small|not be faster|without fusion)")


@pytest.fixture
def rounding(monkeypatch):
    """Lowers a function, and gives the keys from which each of its attentions may be rounded."""
    found, make = [], attention.attention_node
    monkeypatch.setattr(
        attention, "attention_node", lambda a, *rest: found.append(a.rounded_from) or make(a, *rest)
    )

    def lower(function, *args):
        found.clear()
        jax.jit(function).lower(*args)
        return found

    return lower


def attend(x):
    return jax.nn.dot_product_attention(x, x, x)


def permitted(function, permits):
    return lambda *args: call_fused(function, args, {}, permits)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: lambda x: jax.vmap(f)(x[None])[0],
        lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    ],
    ids=["plain", "vmap", "scan"],
)
@pytest.mark.parametrize("inner", [attend, lambda x: jaxint8.ops.attention(x, x, x)])
def test_only_the_permitted_call_is_rounded(normal, rounding, wrap, inner):
    model = wrap(permitted(wrap(inner), Permits(128)))
    found = rounding(jaxint8.fuse(lambda x: model(attend(x))), normal(2, 9, 2, 8))
    assert found == [None, 128]


@pytest.mark.parametrize("how", ["called", "differentiated", "untraceable"])
def test_a_rule_stays_out_of_a_larger_program(normal, how):
    model = permitted(lambda x, *_: jnp.sin(x).sum(), Permits(left_out=("heads",)))
    outer = {
        "called": model,
        "differentiated": jax.value_and_grad(jax.jit(model)),
        "untraceable": lambda x: model(x, object()),
    }[how]
    assert left_out_of(jax.make_jaxpr(jaxint8.fuse(outer))(normal(4))) == {"heads"}


@pytest.mark.parametrize("rule", ["chain", "network"])
def test_a_stored_rule_is_left_out_under_its_later_name(rule):
    record = Record(layers=(), int8_share=1, float_bytes=1, bytes=1, output_error=0)
    stored = dataclasses.replace(record, fusion_left_out={rule: "it raised"}).dumps()
    assert "program" in Record.loads(stored).permits.left_out


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x):
        return attend(nn.DenseGeneral((2, 16))(x))


@pytest.mark.parametrize(
    ("tolerance", "keys", "wanted"), [(0.1, 9, 128), (None, 9, None), (0.1, 4, None)]
)
def test_the_guard_tries_bfloat16_where_it_is_faster(monkeypatch, normal, tolerance, keys, wanted):
    monkeypatch.setattr(guard, "bfloat16_is_faster", lambda: True)
    variables = jax.jit(Attending().init)(jax.random.key(0), x := normal(32, keys, 32))
    quantize = functools.partial(jaxint8.quantize, tolerance=tolerance, remedies=False)
    report = jaxint8.report(quantize(Attending(), variables, data=x)[0])
    assert report.bfloat16_attention_from == wanted
    assert ("bfloat16" in str(report)) == bool(wanted)


class NnxAttending(nnx.Module):
    def __init__(self):
        self.layer = nnx.LinearGeneral(32, (2, 16), rngs=nnx.Rngs(0))

    def encode(self, x, _):
        return attend(self.layer(x))

    def __call__(self, x):
        return self.encode(x, object())  # Such an argument would stop a fused call of its own.


@pytest.mark.filterwarnings("error:.*without fusion")
def test_a_loaded_model_keeps_bfloat16_as_an_argument(monkeypatch, normal, rounding, tmp_path):
    monkeypatch.setattr(guard, "bfloat16_is_faster", lambda: True)
    x = normal(32, 9, 32)
    jaxint8.save(tmp_path / "model", jaxint8.quantize(NnxAttending(), data=x, remedies=False))
    model = jaxint8.load(tmp_path / "model", NnxAttending())
    larger = jaxint8.fuse(lambda model, x: attend(model(x)))
    assert rounding(larger, model, x) == [128, None]
