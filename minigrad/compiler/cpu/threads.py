"""The driver that walks a tape, and the threads that share its large steps.

A tape is a row of calls, each [the kernel's address, the length of this entry, a word for the driver, arguments…], and
then a 0. If the kernel returns JUMP, that word is the distance to go. If it returns an error's number, the word is
added to that, and the sum goes back to Python. So does a call whose address is −1, which asks Python to run something.

Waking a thread takes as long as a piece of work does, so helpers wait in machine code and watch a board, on which any
tape can post its pieces. When nothing has come for a while they leave, until a tape calls them back.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache as memoized

from minigrad.compiler.cpu import cache, ir, signals
from minigrad.compiler.cpu.ir import (
    ARGS,
    JUMP,
    POSITION,
    SCRATCH,
    SLOTS,
    THREADS,
    Kernel,
    Pointer,
    Value,
    atomic,
    plumbing,
)
from minigrad.compiler.cpu.native import numba_threads
from minigrad.transforms.forks import lock

HEADER, IN_PYTHON = 3, -1
MOST_THREADS = 16
PATIENCE = 0.002  # seconds for which a helper watches an empty board before it leaves
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)  # a call releases the GIL

# The board. OPEN, which every helper watches, has a cache line to itself: it is 256 × threads + the pieces left.
OPEN, TAKEN, DONE, STATUS, JOB, FRAME, LAST, PRESENT = 0, 8, 9, 10, 11, 12, 13, 14
_board = (ctypes.c_int64 * 16)()
BOARD = ctypes.addressof(_board)


@plumbing
def drive(k: Kernel) -> None:
    position = k.variable("position", SLOTS[POSITION])
    with k.as_long_as(ARGS[position] != 0):
        entry, status = k.let("entry", ARGS.at(position)), k.variable("status", 1)
        with k.when(entry[0] != IN_PYTHON):
            k.set(status, ir.call(entry[0], entry.at(HEADER), SLOTS))
        with k.when(status > 0):
            k.store(SLOTS, POSITION, position + entry[1])
            k.leave(entry[2] + status)
        k.set(position, position + entry[1])
        with k.when(status == JUMP):  # a branch, which the processor can guess, and not a choice that it must wait for
            k.set(position, position + entry[2])
            with k.when(entry[2] < 0):  # the end of a loop's body
                interrupted = signals.poll(k)
                with k.when(interrupted > 0):
                    k.leave(interrupted)
    k.store(SLOTS, POSITION, 0)


@plumbing
def roll_call(k: Kernel) -> None:
    """Go back to Python, for `call_helpers`, if any of them has left."""
    with k.when((SLOTS[THREADS] > 1) & (atomic("load", ir.pointer(k.number("board")).at(PRESENT)) < SLOTS[THREADS])):
        k.leave(1)


def _run_piece(k: Kernel, job: Pointer, slots: Pointer, piece: Value, thread: Value | int) -> Value:
    """Each thread has memory of its own: a copy of the slots, and then room for what lives within one piece."""
    drive, slot_count, slot_bytes, own_bytes, tape_length = (job[i] for i in range(5, 10))
    own = k.let("own", ir.pointer(slots[job[0]] + job[1] + thread * own_bytes))
    for i in k.range("i", slot_count):
        k.store(own, i, slots[i])
    k.store(own, SCRATCH, own.address + slot_bytes)
    k.store(own, POSITION, 0)
    k.store(own, THREADS, int(isinstance(thread, int)))  # only the caller's thread answers signals
    return ir.call(drive, job.at(10 + piece * tape_length), own)


def _claim(k: Kernel, board: Pointer, thread: Value | int) -> Value:
    """Try to take a piece, if this thread may: 1 if it did, 0 if another was quicker, and −1 if there is none."""
    seen, outcome = k.let("seen", atomic("load", board.at(OPEN))), k.variable("outcome", -1)
    with k.when((seen & 255 > 0) & (seen >> 8 > thread)):
        k.set(outcome, (atomic("cmpxchg", board.at(OPEN), seen, seen - 1) == seen).astype(ir.INT64))
    return outcome


@plumbing
def share(k: Kernel) -> None:
    """Run pieces. After the arguments of `_run_piece` comes a tape for each.

    The owner works from the first piece and helpers from the last, so that a core tends to meet the same memory again.
    """
    board, pieces = k.let("board", ir.pointer(ARGS[2])), k.let("pieces", ARGS[3])
    threads = k.let("threads", ir.instruction("smin", ARGS[4], SLOTS[THREADS]))
    posted, mine, status = k.variable("posted", threads > 1), k.variable("mine", 0), k.variable("status", 0)
    with k.when(posted):
        k.set(posted, atomic("xchg", board.at(TAKEN), 1) == 0)
    with k.when(posted):
        for field, word in (JOB, ARGS.address), (FRAME, SLOTS.address), (LAST, pieces - 1), (DONE, 0), (STATUS, 0):
            k.store(board, field, word)
        k.do(atomic("xchg", board.at(OPEN), threads * 256 + pieces))
    done = k.variable("done", 0)
    with k.as_long_as(mine + done < pieces):
        claim = k.variable("claim", 1)
        with k.when(posted):
            k.set(claim, _claim(k, board, 0))
        k.set(status, ir.instruction("smax", status, signals.poll(k)))
        with k.when(claim > 0):
            k.set(status, ir.instruction("smax", status, _run_piece(k, ARGS, SLOTS, mine, 0)))
            k.set(mine, mine + 1)
        with k.when(claim < 0):
            k.do(ir.call("sched_yield", returns=None))
            k.set(done, atomic("load", board.at(DONE)))
    with k.when(posted):
        k.set(status, ir.instruction("smax", status, board[STATUS]))
        k.do(atomic("xchg", board.at(TAKEN), 0))
    k.leave(status)


@plumbing
def help_out(k: Kernel) -> None:
    """Its two arguments are the board and the number of this thread."""
    board, thread = ARGS, SLOTS.address
    busy_at = k.variable("busy_at", signals.now(k))
    idle = k.variable("idle", 0)
    with k.as_long_as(idle < int(PATIENCE * signals.ticks_a_second())):
        claim = _claim(k, board, thread)
        with k.when(claim > 0):
            job, slots = k.let("job", ir.pointer(board[JOB])), k.let("frame", ir.pointer(board[FRAME]))
            piece = k.let("piece", atomic("add", board.at(LAST), -1))
            k.do(atomic("max", board.at(STATUS), _run_piece(k, job, slots, piece, thread)))
            k.do(atomic("add", board.at(DONE), 1))
            k.set(busy_at, signals.now(k))
        with k.when(claim < 0):
            k.do(ir.call("sched_yield", returns=None))
            k.set(idle, signals.now(k) - busy_at)


def _setting(name: str) -> int | None:
    text = os.environ.get(name, "").split(",")[0].strip()
    return int(text) if text.isdigit() and int(text) else None


@memoized
def most() -> int:
    """The threads that the environment allows, for which a program keeps room."""
    cores = os.cpu_count() or 1
    return min(_setting("NUMBA_NUM_THREADS") or min(_setting("OMP_NUM_THREADS") or cores, cores), MOST_THREADS)


@memoized
def _within_quota() -> int:
    """Those of them that the process's affinity and its container's quota leave."""
    if most() == 1 or _setting("NUMBA_NUM_THREADS"):
        return most()
    with lock:
        import joblib

    return min(most(), joblib.cpu_count())


def allowed() -> int:
    """The threads that this call may use. A Dask worker has given its cores to its tasks already."""
    if getattr(getattr(sys.modules.get("distributed.worker"), "thread_state", None), "execution_state", None):
        return 1
    return min(_within_quota(), numba_threads() or MOST_THREADS)


def call_helpers(threads: int) -> None:
    """Start those of the `threads` − 1 helpers that are not at the board."""
    code = KERNEL(cache.address(help_out()))
    # Two helpers of one number would share their scratch memory. An interpreter that is exiting starts none.
    with _starting, suppress(RuntimeError):
        _board[PRESENT] = threads
        for number in range(1, threads):
            if number not in _helpers or _helpers[number].done():
                _helpers[number] = _pool.submit(code, _board, number)
                _helpers[number].add_done_callback(lambda _: _board.__setitem__(PRESENT, 0))


def _start_afresh() -> None:
    """Threads do not survive a fork, and one of them may have held the board."""
    global _pool, _helpers, _starting
    most.cache_clear()
    _within_quota.cache_clear()
    _board[:] = [0] * len(_board)
    _pool = ThreadPoolExecutor(MOST_THREADS, "minigrad")
    _helpers = {}
    _starting = threading.Lock()


_pool: ThreadPoolExecutor
_helpers: dict[int, Future[int]]
_starting: threading.Lock
_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
