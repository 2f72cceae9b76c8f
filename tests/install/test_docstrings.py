"""The examples in the installed package's docstrings."""

import doctest

import numpy as np

from jaxint8 import ops


def test_the_examples_of_the_operations_hold():
    names = {name: getattr(ops, name) for name in ops.__all__}
    runner = doctest.DocTestRunner()
    for name, value in names.items():
        for test in doctest.DocTestFinder().find(value, name, globs=names | {"np": np}):
            runner.run(test)
    assert runner.tries and not runner.failures
