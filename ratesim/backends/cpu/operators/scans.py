"""The time loop of a scan, and the operator that moves a block of steps in or out."""

from typing import Any

from numba import int64

from ratesim.backends.cpu.operators.copies import copy_strided
from ratesim.backends.cpu.runtime.primitives import (
    AFTER,
    BACKWARDS,
    BEFORE,
    BLOCK_STEPS,
    CAPACITY,
    COUNT,
    ELEMENT,
    ELEMENTS,
    FIRST,
    IN_STEP,
    MODE,
    PASSED,
    POSITION,
    STEP,
    TAPE,
    THREADS,
    TILE,
    array,
    ask,
    compiled,
    flush_denormals,
    invoke,
    pointer,
)
from ratesim.backends.cpu.runtime.team import share


@compiled
def work_on_tiles(jobs: Any) -> None:
    """The addresses of functions for this thread's number and for the count of threads, and of
    `drive`; whether they are a team; the end of this table; and each tile's worker, table and run.
    """
    thread, threads, passed = ask(jobs[0]), ask(jobs[1]), 0
    for n in range(5, jobs[4], 3):
        if thread == (jobs[n] if jobs[3] else jobs[n] % threads):
            run = pointer(jobs[n + 2], int64)
            run[THREADS], run[PASSED] = threads if jobs[3] else 1, passed
            invoke(jobs[2], (pointer(jobs[n + 1], int64), run))
            passed = run[PASSED]


@compiled
def drive(table: Any, run: Any, zero: Any) -> None:
    """Take one tile through `COUNT` steps, block by block.

    The table's first entries bound a list of the entries that follow the step. Before that list
    stand the end of the step's own part of it, and the address of the scan's code.
    """
    mode, length = flush_denormals(-1), run[BLOCK_STEPS]
    blocks = (run[COUNT] + length - 1) // length
    for number in range(blocks):
        start = length * (blocks - 1 - number if run[BACKWARDS] else number)
        count = min(length, run[COUNT] - start)
        _call(table, run, BEFORE, start, 0, count)
        for turn in range(count):
            _call(table, run, IN_STEP, start, count - 1 - turn if run[BACKWARDS] else turn, 1)
        _call(table, run, AFTER, start, 0, count)
    flush_denormals(mode)


@compiled
def _call(table: Any, run: Any, part: int, start: int, turn: int, steps: int) -> None:
    in_block = turn * run[TILE]
    on_tape = run[ELEMENT] * run[CAPACITY] + start * run[TILE] + in_block
    middle = table[table[0] - 2]
    first, last = (table[0], middle) if part == IN_STEP else (middle, table[1])
    for n in range(first, last, 4):  # position, start, bytes in a row, whether on the tape
        moved = run[TAPE] + on_tape * table[n + 2] if table[n + 3] else in_block * table[n + 2]
        table[table[n]] = table[n + 1] + moved
    run[MODE], run[ELEMENTS] = part, steps * run[TILE]
    run[POSITION], run[STEP] = start + turn, run[FIRST] + start + turn
    invoke(table[table[0] - 1], (table, run))


@compiled
def transfer(a: Any, run: Any, zero: Any) -> None:
    """block, size, port, whether it goes out

    A port holds the address of a (trial, time, unit) array, and its strides: two in bytes, and
    the last in numbers.
    """
    port, size = pointer(a[3], int64), a[2]
    first, last = share(run[TILE], run)
    for b in range(first, last):
        for step in range(run[ELEMENTS] // run[TILE]):
            offset = (run[ELEMENT] + b) * port[1] + (run[POSITION] + step) * port[2]
            outer, inner = pointer(port[0] + offset, zero), array(a, 0, step * run[TILE] + b, zero)
            if a[4]:
                copy_strided(outer, inner, size, 1)
            else:
                copy_strided(inner, outer, size, port[3])
