"""Functions from a program to a program, which run once when it is lowered."""

import functools

from jaxint8._program.memory import plan_memory
from jaxint8._program.passes.chains import join_chains
from jaxint8._program.passes.codes import choose_codes
from jaxint8._program.passes.epilogues import fold_epilogues, group_siblings
from jaxint8._program.passes.schedule import divide, group_steps, hoist
from jaxint8._program.passes.simplify import drop_unused, forward_copies, merge_repeats
from jaxint8._program.passes.views import place_views
from jaxint8._program.passes.windows import drop_idle_taps, fold_padding, split_phases
from jaxint8._program.program import Program

PASSES = (
    forward_copies,
    merge_repeats,
    fold_padding,
    drop_unused,
    split_phases,
    drop_idle_taps,
    hoist,
    group_siblings,
    fold_epilogues,
    place_views,
    group_steps,
    divide,
    choose_codes,
    join_chains,
    plan_memory,
)


def prepared(program: Program) -> Program:
    """Runs all the passes, and returns an equivalent program that is ready to be encoded."""
    return functools.reduce(lambda own, change: change(own), PASSES, program)
