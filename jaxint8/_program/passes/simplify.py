"""Passes that remove work: copies, repeated steps, and steps that nothing reads."""

from jaxint8._program.program import PLACE, Buffer, Program, Stage, Storage


def substituted(stage: Stage, moved: dict[Storage, Buffer]) -> Stage:
    """Returns the stage with each storage in `moved` replaced by its view."""
    if not any(b.storage in moved for b in (*stage.read(), *stage.written())):
        return stage
    return stage.mapped(lambda b: b.moved_to(moved[b.storage]) if b.storage in moved else b)


def forward_copies(program: Program) -> Program:
    """Has readers take a slice or copy from its source. A reshaped slice stays a copy."""
    readers, moved, kept = program.readers(), dict[Storage, Buffer](), []
    for stage in program.stages:
        stage = substituted(stage, moved)
        if (step := stage.step) and step.op == "copy":
            out, (source,) = step.out, step.operands
            is_same = out.shape == source.shape and out.storage[2:] == source.storage[2:]
            own_readers = readers.get(out.storage, ())
            if is_same and (source.is_whole or all(b.pixels == out.pixels for _, b in own_readers)):
                moved[out.storage] = source
                continue
        kept.append(stage)
    return program.with_stages(kept)


def _is_quicker_again(stage: Stage) -> bool:
    """Whether a per-channel step is cheaper to repeat in each epilogue than to store."""
    step = stage.step
    is_affine = bool(step and step.op in ("add", "sub", "mul", "div"))
    return is_affine and stage.pixels > 1 and any(b.pixels == 1 for b in stage.read())


def merge_repeats(program: Program) -> Program:
    """Merges identical stages, such as the mean that a norm's `mean` and `var` both compute."""
    first: dict[Stage, Buffer] = {}
    moved: dict[Storage, Buffer] = {}
    kept = []
    for stage in program.stages:
        stage = substituted(stage, moved)
        out, is_placed = stage.final, stage.step and stage.step.op == PLACE
        if not (is_placed or out.storage in program.results or _is_quicker_again(stage)):
            nameless = out._replace(storage=out.storage._replace(number=-1))
            earlier = first.setdefault(substituted(stage, {out.storage: nameless}), out)
            if earlier != out:
                moved[out.storage] = earlier
                continue
        kept.append(stage)
    return program.with_stages(kept)


def drop_unused(program: Program) -> Program:
    needed, kept = set(program.results), []
    for stage in reversed(program.stages):
        if stage.final.storage in needed:
            needed.update(buffer.storage for buffer in stage.read())
            kept.append(stage)
    return program.with_stages(reversed(kept))
