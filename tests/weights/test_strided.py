import numpy as np

from jaxint8._graph.strided import Strided
from jaxint8._graph.views import NoMatch


def random_step(rng, view, array):
    axis, choice = int(rng.integers(array.ndim)), rng.integers(5)
    if choice == 0:
        order = rng.permutation(array.ndim).tolist()
        return view.transposed(order), array.transpose(order)
    if choice == 1:
        first = int(rng.choice([n for n in range(1, array.size + 1) if array.size % n == 0]))
        shape = [(first, array.size // first), (first, 1, array.size // first)][rng.integers(2)]
        return view.reshaped(shape), array.reshape(shape)
    if choice == 2:
        start, step = int(rng.integers(array.shape[axis])), int(rng.integers(1, 3))
        kept = array[(slice(None),) * axis + (slice(start, None, step),)]
        return view.sliced(axis, start, kept.shape[axis], step), kept
    if choice == 3:
        return view.flipped(axis), np.flip(array, axis)
    shape = (2, *array.shape)
    return view.broadcast(shape, range(1, len(shape))), np.broadcast_to(array, shape)


def test_a_view_holds_what_numpy_gives(rng):
    whole, followed = np.arange(288).reshape(4, 6, 12), 0
    for _ in range(400):
        view, array = Strided.whole(whole.shape), whole
        try:
            for _ in range(4):
                view, array = random_step(rng, view, array)
        except NoMatch:
            continue
        followed += 1
        np.testing.assert_array_equal(view.indices(np), array)
        assert view.distinct == len(np.unique(array))
        if array.size > 1:
            np.testing.assert_array_equal(view.of(whole), array)
    assert followed > 250


def test_equal_views_compare_equal():
    whole = Strided.whole((4, 6, 12))
    assert whole.reshaped((24, 12)).transposed([1, 0]) == whole.regrouped([2], [0, 1])
