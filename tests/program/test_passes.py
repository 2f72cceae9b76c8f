"""What the passes make of small models, read off their programs with no compiling."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops
from jaxint8._fusion.rules import rewrite
from jaxint8._program.program import Head, Home, Joins

pytestmark = pytest.mark.skipif(jaxint8.info().backend == "xla", reason="needs the tuned kernels")


def dense(inputs, features):
    weights = ops.quantize_weights(np.ones((inputs, features)))
    return lambda x: ops.dense(x, weights)


def conv(inputs, features, size=3, **options):
    weights = ops.quantize_weights(np.ones((size, size, inputs, features)))
    return lambda x: ops.conv(x, weights, input_range=(-4, 4), **options)


def program_of(function, *shape, dtype=np.float32):
    graph = rewrite(jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, dtype)), "auto").graph
    (program,) = (node.params["program"] for node in graph.nodes if node.name == "program")
    return program


def heads(program):
    return [stage.head for stage in program.stages if stage.head]


def steps(program):
    return [step.op for stage in program.stages for step in stage.tail]


def test_a_program_prints():
    first, second, scale = conv(8, 16), conv(16, 8), np.arange(16, dtype="f")
    program = program_of(lambda x: second(nn.leaky_relu(first(x) * scale)), 2, 6, 6, 8)
    assert "  v2: float32[36, 16] in tile = conv3x3(in0 or v1) | mul in1 | leaky_relu" in str(
        program
    )
    assert "    v3: uint8[36, 16] in item = codes(v2)" in str(program)


def test_any_function_runs_on_the_tile_and_only_its_codes_are_stored():
    first, second = conv(8, 16), conv(16, 8)
    program = program_of(lambda x: second(jax.nn.mish(first(x))), 2, 6, 6, 8)
    _, stage, _ = program.stages
    assert "tanh" in steps(program) and stage.writes
    assert {program.places[buffer.storage][0] for buffer in stage.written()} == {Home.TILE}


def test_nested_concatenations_and_slices_copy_nothing():
    first, grow, more, last = conv(8, 16), conv(8, 8), conv(24, 8), conv(32, 8, 1)

    def model(x):
        x = first(x)
        x = jnp.concatenate([x, grow(x[..., 8:])], -1)
        return last(jnp.concatenate([x, more(x)], -1))

    program = program_of(model, 2, 6, 6, 8)
    assert heads(program) == [Head.COPY, *[Head.CONV] * 4] and not steps(program)
    assert len({stage.final.storage for stage in program.stages[1:3]}) == 1
    assert program.places[program.stages[3].final.storage][0] is Home.TILE  # Only codes are stored.


def test_zeros_around_an_image_become_the_padding_of_its_window():
    first, second = conv(8, 8), conv(8, 8, padding="VALID")
    program = program_of(
        lambda x: second(jnp.pad(first(x), [(0, 0), (1, 2), (0, 1), (0, 0)])), 2, 6, 6, 8
    )
    assert Head.RESAMPLE not in heads(program)
    assert program.stages[-1].window.padding == program.stages[-1].margins == ((1, 2), (0, 1))


def test_a_transposed_convolution_multiplies_each_tap_once_for_each_input():
    layer = conv(8, 8, 4, input_dilation=2, padding=2)
    program = program_of(lambda x: nn.relu(layer(x)), 2, 6, 6, 8)
    phases = [stage for stage in program.stages if stage.product]
    assert sorted(tap for stage in phases for tap in stage.taps) == list(range(16))
    assert {stage.pixels for stage in phases} == {36} and len(
        {stage.codes for stage in phases}
    ) == 1


def test_taps_that_meet_only_padding_are_dropped():
    layer = conv(8, 8)
    (stage,) = (s for s in program_of(lambda x: nn.relu(layer(x)), 50, 1, 1, 8).stages if s.product)
    assert stage.taps == (4,)


def test_a_norm_before_a_convolution_takes_the_tiles_of_the_one_before():
    first, second, scale = conv(8, 8), conv(8, 8), np.arange(8, dtype="f")
    program = program_of(lambda x: second(nn.relu((y := first(x)) * scale)) + y, 2, 6, 6, 8)
    copy, last = program.stages[2:]
    assert (copy.head, copy.joins) == (Head.COPY, Joins.LOOP)
    assert copy.epilogue.low == 0 and last.epilogue.residual == copy.input


def test_a_pool_takes_the_bands_of_a_shallow_convolution_that_nothing_else_reads():
    def pool_joins(layer, channels, skips=False):
        def network(x):
            y = nn.relu(layer(x))
            return nn.max_pool(y, (2, 2), (2, 2)) + (y[:, ::2, ::2] if skips else 0)

        stages = program_of(network, 1, 8, 8, channels).stages
        return next(stage.joins for stage in stages if stage.head is Head.MAX)

    assert pool_joins(conv(3, 8), 3) is Joins.LOOP
    assert pool_joins(conv(3, 8), 3, skips=True) is pool_joins(conv(64, 8), 64) is Joins.SECTION


def test_a_gated_block_is_one_segment_whose_wide_rows_stay_in_a_block():
    gate, up, down = dense(16, 64), dense(16, 64), dense(64, 16)
    program = program_of(lambda x: x + down(nn.silu(gate(x)) * up(x)), 3, 10, 16)
    assert [stage.joins for stage in program.stages] == [
        Joins.NOTHING,
        Joins.LOOP,
        *[Joins.SEGMENT] * 2,
    ]
    assert {home for own, (home, _) in program.places.items() if own.size == 64} == {Home.BLOCK}


def test_a_large_dense_layer_behind_a_convolution_takes_the_whole_batch():
    first, last = conv(8, 8), dense(288, 100)
    program = program_of(lambda x: last(first(x).reshape(len(x), -1)), 4, 6, 6, 8)
    assert program.stages[-1].joins is Joins.NOTHING
    assert program.places[program.stages[-1].input.storage][0] is Home.CALL


def test_half_precision_is_converted_only_at_the_edges():
    first, second = dense(16, 32), dense(32, 8)
    program = program_of(lambda x: second(nn.gelu(first(x))), 5, 16, dtype=jnp.bfloat16)
    halves = {storage for storage in program.places if storage.dtype != "float32"}
    assert halves == {*program.operands, *program.results} and steps(program) == ["copy", "copy"]


def test_a_deep_network_reuses_its_memory():
    layer = conv(8, 8)

    def places(depth):
        def model(x):
            for _ in range(depth):
                x = x + layer(nn.relu(layer(x)))
            return x

        return max(
            at for home, at in program_of(model, 1, 8, 8, 8).places.values() if home is Home.ITEM
        )

    assert places(12) <= 1.5 * places(3)
