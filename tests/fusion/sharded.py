"""A small decoder, with its shardings written in the ways that JAX libraries write them."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxint8

BATCH, WIDTH, HEADS, HEAD, VOCABULARY, SLOTS, DEPTH = 4, 32, 2, 16, 96, 12, 2
ROWS, BY_HEAD, BY_COLUMN = P("data"), P("data", None, "model"), P(None, "model")
CACHE = P(None, "data", None, "model")


def mesh_of(style, *sizes):
    kind = AxisType.Auto if style in ("constraint", "jit") else AxisType.Explicit
    return jax.make_mesh(sizes, ("data", "model"), (kind, kind))


@dataclasses.dataclass(frozen=True)
class Decoder:
    """`style` is "constraint", "jit", "out_sharding", "device_put", "shard_map", or None."""

    style: str | None = None
    mesh: jax.sharding.Mesh | None = None
    scans: bool = True

    def placed(self, x, spec):
        if self.style is None:
            return x
        sharding = NamedSharding(self.mesh, spec)
        if self.style == "jit":
            return jax.jit(lambda x: x, out_shardings=sharding)(x)
        ways = {"constraint": jax.lax.with_sharding_constraint, "device_put": jax.device_put}
        return ways.get(self.style, jax.reshard)(x, sharding)

    def typed(self, spec):
        return NamedSharding(self.mesh, spec) if self.style and self.mesh.explicit_axes else None

    def einsum(self, equation, a, b, spec):
        return self.placed(jnp.einsum(equation, a, b, out_sharding=self.typed(spec)), spec)

    def attention(self, q, k, v, start):
        def attend(q, k, v, start):
            scores = jnp.einsum("btnh,bsnh->bnts", q, k) / 4
            scores = (
                scores if self.style == "shard_map" else self.placed(scores, P("data", "model"))
            )
            seen = jnp.arange(SLOTS) <= start + jnp.arange(q.shape[1])[:, None]
            return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(jnp.where(seen, scores, -1e30)), v)

        if self.style == "shard_map":
            specs = {"in_specs": (*[BY_HEAD] * 3, P()), "out_specs": BY_HEAD}
            attend = jax.shard_map(attend, mesh=self.mesh, **specs)
        return attend(q, k, v, start)

    def block(self, x, w, cache, start):
        h = self.placed(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6), ROWS)
        q, *new = (self.einsum("btd,dnh->btnh", h, w[name], BY_HEAD) for name in "qkv")
        pairs = zip(cache, new, strict=True)
        cache = [
            self.placed(jax.lax.dynamic_update_slice_in_dim(*own, start, 1), BY_HEAD)
            for own in pairs
        ]
        x += self.einsum("btnh,nhd->btd", self.attention(q, *cache, start), w["out"], ROWS)
        h = jax.nn.silu(self.einsum("btd,df->btf", x, w["up"], BY_HEAD))
        return x + self.einsum("btf,fd->btd", h, self.placed(w["down"], P("model")), ROWS), cache

    def __call__(self, params, tokens, cache, start):
        x = jnp.asarray(params["table"]).at[tokens].get(out_sharding=self.typed(ROWS))
        x, layers = self.placed(x, ROWS), (params["layers"], cache)
        if self.scans:
            x, cache = jax.lax.scan(lambda x, own: self.block(x, *own, start), x, layers)
        else:
            updated = []
            for at in range(DEPTH):
                x, own = self.block(x, *jax.tree.map(lambda a, at=at: a[at], layers), start)
                updated.append(own)
            cache = jax.tree.map(lambda *own: jnp.stack(own), *updated)
        logits = self.einsum("bd,dv->bv", x[:, -1], params["head"], ROWS)
        return x, logits.argmax(-1), cache

    def arguments(self):
        """The parameters, and the rest."""
        rng = np.random.default_rng(0)

        def array(spec, *shape):
            return self.on_the_mesh(rng.standard_normal(shape, np.float32) / 6, spec)

        layers = {name: array(P(None, None, "model"), DEPTH, WIDTH, HEADS, HEAD) for name in "qkv"}
        layers["out"] = array(BY_COLUMN, DEPTH, HEADS, HEAD, WIDTH)
        layers["up"] = array(P(None, None, "model"), DEPTH, WIDTH, 48)
        layers["down"] = array(BY_COLUMN, DEPTH, 48, WIDTH)
        table, head = array(P(), VOCABULARY, WIDTH), array(BY_COLUMN, WIDTH, VOCABULARY)
        tokens = self.on_the_mesh(rng.integers(0, VOCABULARY, (BATCH, 3), np.int32), ROWS)
        cache = [array(CACHE, DEPTH, BATCH, SLOTS, HEADS, HEAD) for _ in "kv"]
        return {"layers": layers, "table": table, "head": head}, (tokens, cache, np.int32(5))

    def on_the_mesh(self, x, spec):
        return jax.device_put(x, self.style and NamedSharding(self.mesh, spec))


def collectives(compiled):
    return set(
        re.findall("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())
    )


def custom_calls(text):
    return sorted(re.findall(r'(?:target="|custom_call @)jaxint8_(\w+?)_v\d', text))


def quantized(model, params, args):
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None))
        for x in jax.tree.leaves(args)
    ]
    batch = jax.tree.unflatten(jax.tree.structure(args), shapes)
    return jaxint8.quantize(model, params, data=[batch], tolerance=None)


@functools.cache
def unsharded(scans=True):
    """The decoder with no shardings: its report, its custom calls and its results."""
    params, args = Decoder(scans=scans).arguments()
    qmodel, qparams = quantized(Decoder(scans=scans), params, args)
    lowered = jax.jit(qmodel).lower(qparams, *args)
    results = jax.device_get(lowered.compile()(qparams, *args))
    return jaxint8.report(qmodel), custom_calls(lowered.as_text()), results
