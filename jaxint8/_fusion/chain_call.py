"""Orders a chain's steps, gives them slots, and makes the call. See xla_ffi/handlers/chain.cc."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.chain_steps import OPERATIONS, Operand, Rows, Shared, Step
from jaxint8._fusion.replacement import typed_as
from jaxint8._graph.graph import Node, Value
from jaxint8._numerics.arrays import Array
from jaxint8._ops import custom_call
from jaxint8._ops.custom_call import float_bits
from jaxint8._ops.dense import ACTIVATIONS

# As `Slot::Kind` in xla_ffi/operators/chain.h.
_INPUT, _OUTPUT, _SHARED, _CONSTANT, _BLOCK, _PASSING = range(6)


def _without_repeats(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    """A norm written with `mean` and `var` centres its input twice."""
    first: dict[Any, Rows] = {}
    same: dict[Operand, Operand] = {}
    kept = []
    for step in steps:
        operands = [same.get(own, own) if isinstance(own, Rows) else own for own in step.operands]
        bits = [float_bits(own) if isinstance(own, float) else own for own in operands]
        key = step.operation, step.activation, step.offset, step.out.width, *bits
        if step.product is None and key in first and step.out.value not in results:
            same[step.out] = first[key]
        else:
            first.setdefault(key, step.out)
            kept.append(dataclasses.replace(step, operands=operands))
    return kept


def _siblings_together(steps: Sequence[Step]) -> list[Step]:
    """Products of one input share its quantization and one parallel loop."""
    runs: list[list[Step]] = []
    by_input: dict[Operand, list[Step]] = {}
    for step in steps:
        if step.product is not None and len(step.operands) == 1 and step.operands[0] in by_input:
            by_input[step.operands[0]].append(step)
        else:
            runs.append([step])
            if step.product is not None:
                by_input[step.operands[0]] = runs[-1]
    return [step for run in runs for step in run]


def _with_epilogues(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    """A product applies the bias, activation and residual that follow it to each of its tiles."""
    uses = collections.Counter(operand for step in steps for operand in step.operands)
    kept: list[Step] = []
    made: dict[Operand, int] = {}
    for step in steps:
        for operand in step.operands:
            at = made.get(operand, -1)
            if at < 0 or uses[operand] > 1 or kept[at].out.value in results:
                continue
            maker, others = kept[at], [other for other in step.operands if other != operand]
            if (
                maker.product is None
                or len(maker.operands) > 1
                or maker.out.width != step.out.width
            ):
                continue
            is_ready = all(
                isinstance(other, Rows)
                and other.width == step.out.width
                and made.get(other, -1) < at
                for other in others
            )
            shifts = [o for o in others if isinstance(o, Shared) and o.width == step.out.width]
            if step.operation == "add" and shifts and not (maker.activation or maker.shift):
                kept[at] = dataclasses.replace(maker, out=step.out, shift=shifts[0])
            elif step.operation == "activate" and maker.activation is None:
                kept[at] = dataclasses.replace(maker, out=step.out, activation=step.activation)
            elif step.operation == "add" and is_ready:
                kept[at] = dataclasses.replace(
                    maker, out=step.out, operands=maker.operands + others
                )
            else:
                continue
            made[step.out] = at
            break
        else:
            made[step.out] = len(kept)
            kept.append(step)
    return kept


class _Program:
    """Scratch slots are reused as soon as their last reader has run."""

    def __init__(self, steps: Sequence[Step], results: Sequence[Value]) -> None:
        self.slots: list[tuple[int, int]] = []
        self.inputs: list[Rows | Shared] = []
        self.outputs: list[Rows] = []
        self._numbers: dict[Any, int] = {}
        free = collections.defaultdict(list)
        last = {operand: at for at, step in enumerate(steps) for operand in step.operands}
        encoded = []
        # A call takes its batch from its first operand.
        self._slot_to_read(next(o for o in steps[0].operands if isinstance(o, Rows)))
        for at, step in enumerate(steps):
            a, b, *_ = *map(self._slot_to_read, step.operands), -1
            for operand in dict.fromkeys(step.operands):
                number = self._slot_to_read(operand)
                if last[operand] == at and self.slots[number][0] >= _BLOCK:
                    free[self.slots[number]].append(number)
            if step.out.value in results:
                slot = _OUTPUT, step.out.width
                self.outputs.append(step.out)
            else:
                life = steps[at : last.get(step.out, at) + 1]
                slot = _PASSING if all(s.product is None for s in life) else _BLOCK, step.out.width
            out = self._numbers[step.out] = free[slot].pop() if free[slot] else self._new(slot)
            operation = -1 if step.product is not None else OPERATIONS.index(step.operation)
            offset = 1 + self._slot_to_read(step.shift) if step.shift else step.offset
            encoded += [operation, list(ACTIVATIONS).index(step.activation), out, a, b, offset]
        self.numbers = np.array([len(self.slots), *np.ravel(self.slots), *encoded], np.int32)

    def _new(self, slot: tuple[int, int]) -> int:
        self.slots.append(slot)
        return len(self.slots) - 1

    def _slot_to_read(self, operand: Operand) -> int:
        key = float_bits(operand) if isinstance(operand, float) else operand
        if key not in self._numbers:
            if isinstance(operand, float):
                self._numbers[key] = self._new((_CONSTANT, float_bits(operand)))
            else:
                kind = _INPUT if isinstance(operand, Rows) else _SHARED
                self._numbers[key] = self._new((kind, operand.width))
                self.inputs.append(operand)
        return self._numbers[key]


def _counts(steps: Sequence[Step]) -> dict[str, int]:
    whole = [s for s in steps if all(isinstance(o, Rows) and o.width > 1 for o in s.operands)]
    activated = {step.out for step in steps if step.activation}
    statistics: set[Operand] = set()  # Sums over a row, and the single numbers made of them.
    for step in steps:
        if step.out.width == 1 and (step.operation == "sum" or statistics & set(step.operands)):
            statistics.add(step.out)
    return {
        "chain": 1,
        "product": sum(step.product is not None for step in steps),
        "activation": sum(step.activation is not None for step in steps),
        "gate": sum(s.operation == "mul" and not activated.isdisjoint(s.operands) for s in whole),
        "residual": sum(s.operation in ("add", "product") and len(s.operands) == 2 for s in whole),
        "norm": sum(s.operation in ("sqrt", "rsqrt") and s.out in statistics for s in steps),
    }


def chain_node(
    steps: Sequence[Step], results: Sequence[Value], batch: tuple[Any, ...], backend: str
) -> Node:
    ordered = _with_epilogues(_siblings_together(_without_repeats(steps, results)), results)
    program = _Program(ordered, results)
    products = [step.product for step in ordered if step.product is not None]
    values, structure = jax.tree.flatten(([one.value for one in program.inputs], products))

    def run(*arrays: Array) -> list[Array]:
        inputs, own_products = jax.tree.unflatten(structure, map(jnp.asarray, arrays))
        operands = [
            array.reshape(*batch, one.width)
            if isinstance(one, Rows)
            else custom_call.Shared(one.expand(array))
            for one, array in zip(program.inputs, inputs, strict=True)
        ]
        shapes = [custom_call.Result((out.width,)) for out in program.outputs]
        outputs = custom_call.custom_call(
            "chain", operands + own_products, shapes, backend, program=program.numbers
        )
        by_value = {out.value: y for out, y in zip(program.outputs, outputs, strict=True)}
        return [typed_as(value, by_value[value]) for value in results]

    return Node("chain", values, run, {"program": program.numbers.tobytes()}, _counts(steps))
