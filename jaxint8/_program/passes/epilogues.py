"""Gives each head the steps that follow it, so that they run on its tile while that is in cache."""

import dataclasses
import heapq
import math

from jaxint8._program.ops import Reach, activation_number
from jaxint8._program.program import PLACE, Buffer, Epilogue, Head, Joins, Program, Stage, Step


def group_siblings(program: Program) -> Program:
    """Groups the products of one input, so they share its quantization and one parallel loop."""
    runs: list[list[Stage]] = []
    by_input: dict[Buffer | None, list[Stage]] = {}
    for stage in program.stages:
        if stage.head is Head.PRODUCT and stage.input in by_input:
            by_input[stage.input].append(dataclasses.replace(stage, joins=Joins.LOOP))
            continue
        runs.append([stage])
        if stage.head is Head.PRODUCT:
            by_input[stage.input] = runs[-1]
    return program.with_stages(stage for run in runs for stage in run)


def _with_step(e: Epilogue, step: Step, x: Buffer, is_product: bool) -> Epilogue | None:
    """Returns the epilogue with `step` applied to its result `x`, or None if it cannot be.

    A matmul's epilogue holds only a shift, an activation and a final residual.
    """
    op, others = step.op, [operand for operand in step.operands if operand != x]
    commutes = op in ("add", "mul", "max", "min")
    if len(others) != len(step.operands) - 1 or not (commutes or step.operands[0] == x):
        return None
    other = others[0] if others else x
    op, number = ("max", 0.0) if op == "relu" else (op, other.constant)
    is_unclamped = e.high == math.inf and not e.residual_last
    is_inactive = is_unclamped and e.low == -math.inf and not e.activation
    # Images of one pixel share a tile, which has one factor for each channel.
    is_by_channel = other.pixels == 1 and (x.pixels > 1 or other.storage.shared)
    if op in ("add", "sub", "mul", "div") and is_by_channel and is_inactive and not e.residual:
        is_shift = op == "add" and other.storage.shared and other.width == x.width and not e.affine
        if is_shift or not is_product:
            return dataclasses.replace(e, affine=(*e.affine, (op, other)))
    if op == "add" and other.shape == x.shape and not e.residual:
        return dataclasses.replace(e, residual=other, residual_last=is_product or not is_inactive)
    if op in ("max", "min") and number is not None and not math.isnan(number):
        if is_product:
            is_relu = op == "max" and number == 0 and is_inactive
            return dataclasses.replace(e, activation="relu") if is_relu else None
        if op == "max":
            return dataclasses.replace(e, low=max(e.low, number)) if is_unclamped else None
        return None if e.residual_last else dataclasses.replace(e, high=min(e.high, number))
    if op == "leaky_relu":
        fits = is_inactive and not is_product and number is not None and 0 < number < 1
        return dataclasses.replace(e, activation=op, slope=number or 0.0) if fits else None
    is_built_in = op != PLACE and activation_number(op) and is_inactive
    return dataclasses.replace(e, activation=op) if is_built_in else None


class _Folding:
    def __init__(self, program: Program) -> None:
        self.stages: list[Stage | None] = list(program.stages)
        self._readers, self._numbers = program.readers(), program.unused_numbers()
        self._made = {stage.final.storage: at for at, stage in enumerate(program.stages)}
        self._has_images = any(stage.window for stage in program.stages)

    def _follows(self, at: int, inside: dict[Buffer, int], before: int) -> Step | None:
        """Returns the step at `at`, if it reads only `inside` and what is made before `before`."""
        step = stage.step if (stage := self.stages[at]) else None
        if not step or step.op == PLACE or step.reach is not Reach.ELEMENT:
            return None
        is_ready = (b in inside or self._made.get(b.storage, -1) < before for b in step.operands)
        return step if step.out.shape == next(iter(inside)).shape and all(is_ready) else None

    def _uses(self, buffer: Buffer) -> list[int]:
        return [at for at, _ in self._readers.get(buffer.storage, ())]

    def _tail(self, x: Buffer, uses: list[int], before: int) -> list[int]:
        """Returns the longest run of steps after `x` in which only the last is read elsewhere."""
        unread, pending, taken, best = {x: len(uses)}, sorted(uses), list[int](), 0
        while pending:
            at = heapq.heappop(pending)
            if taken[-1:] == [at] or not (step := self._follows(at, unread, before)):
                continue
            taken.append(at)
            for operand in step.operands:
                if operand in unread:
                    unread[operand] -= 1
            if not any(unread.values()):
                best = len(taken)
            unread[step.out] = len(self._uses(step.out))
            for later in self._uses(step.out):
                heapq.heappush(pending, later)
        return taken[:best]

    def _absorbing(self, stage: Stage, uses: list[int], before: int) -> tuple[Stage, list[int]]:
        """Returns the stage with the following steps folded in, and those steps' positions."""
        x, epilogue, taken = stage.final, stage.epilogue, []
        while len(uses) == 1 and (step := self._follows(uses[0], {x: 1}, before)):
            longer = _with_step(epilogue, step, x, stage.head is Head.PRODUCT)
            if not longer or step.out.storage.dtype != "float32":
                break
            taken += uses
            x, epilogue, uses = step.out, longer, self._uses(step.out)
        tail = self._tail(x, uses, before)
        steps = tuple(step for at in tail if (own := self.stages[at]) for step in own.tail)
        return dataclasses.replace(stage, out=x, epilogue=epilogue, tail=steps), taken + tail

    def _settle(self, at: int, stage: Stage, taken: list[int]) -> None:
        for own in taken:
            self.stages[own] = None
        self.stages[at], self._made[stage.final.storage] = stage, at

    def _feeds_an_image(self, buffer: Buffer) -> bool:
        readers = (own for at in self._uses(buffer) if (own := self.stages[at]))
        return self._has_images and any(
            not own.runs_by_rows or (own.step and own.step.op == PLACE) for own in readers
        )

    def _try_a_copy(self, at: int, stage: Stage, step: Step) -> None:
        """Gives steps before a convolution or pool a copy head, whose epilogue can quantize."""
        whole = (b for b in step.operands if b.shape == step.out.shape and not b.storage.shared)
        x = next(whole, None)
        if not x or x.storage.dtype != "float32" or x.pixels == 1:
            return
        copy = x._replace(
            storage=step.out.storage._replace(number=next(self._numbers), dtype="float32"), first=0
        )
        self.stages[at] = stage.mapped(lambda b: copy if b == x else b)
        head = Stage(Head.COPY, x, copy)
        longer, taken = self._absorbing(head, [at] * step.operands.count(x), at)
        self.stages[at] = stage
        if taken and self._feeds_an_image(longer.final):
            self._settle(at, longer, taken)

    def run(self) -> None:
        before = 0
        for at in range(len(self.stages)):
            if not (stage := self.stages[at]):
                continue
            before = before if stage.joins is Joins.LOOP else at
            if stage.head and stage.final.storage.dtype == "float32":
                self._settle(at, *self._absorbing(stage, self._uses(stage.final), before))
            elif (step := stage.step) and step.op != PLACE and step.reach is Reach.ELEMENT:
                self._try_a_copy(at, stage, step)


def fold_epilogues(program: Program) -> Program:
    folding = _Folding(program)
    folding.run()
    return program.with_stages(filter(None, folding.stages))
