"""Share the pieces of a large step between cores.

Waking a thread takes as long as a piece does, so helpers wait in machine code and watch a board, on which any tape
can post a step. When nothing has come for a while they leave, and the next tape that needs them calls them back.
"""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from minigrad.compiler.cpu import cache
from minigrad.compiler.kernels.loops import PIECES

PATIENCE = 2000  # looks at an empty board before a helper leaves; about a millisecond

# The board. LEFT, which every helper watches, has a cache line to itself.
FIELDS = {"LEFT": 0, "TAKEN": 8, "DONE": 9, "STATUS": 10, "ARGS": 11, "SLOTS": 12, "LAST": 13, "PRESENT": 14}
_board = (ctypes.c_int64 * 16)()
BOARD = ctypes.addressof(_board)

# Sends the driver back to Python, for `call_helpers`, if any of them has left.
ROLL_CALL = """\
def roll_call(args, slots):
    return 0 if peek(words_at(args[0]), {PRESENT}) else 1
""".format(**FIELDS)

# The arguments are the board, the kernel, the number of pieces and of arguments in each, and then all of those. The
# owner works from the first piece and helpers from the last, so that each core tends to meet the same memory again.
SHARE = """\
def share(args, slots):
    board, kernel, pieces, size = words_at(args[0]), args[1], args[2], args[3]
    posted = not exchange(board, {TAKEN}, 1)
    if posted:
        board[{ARGS}], board[{SLOTS}], board[{LAST}] = address_of(args, 0), address_of(slots, 0), pieces - 1
        board[{DONE}] = board[{STATUS}] = 0
        exchange(board, {LEFT}, pieces)
    mine = status = 0
    while fetch_add(board, {LEFT}, -1) > 0 if posted else mine < pieces:
        status = max(status, call_address(kernel, address_of(args, 4 + mine * size), slots))
        mine += 1
    if posted:
        while mine + peek(board, {DONE}) < pieces:
            give_way(board)
        status = max(status, board[{STATUS}])
        exchange(board, {TAKEN}, 0)
    return status
""".format(**FIELDS)

HELP = """\
def help_out(board, unused):
    idle = 0
    while idle < {PATIENCE}:
        idle += 1
        if peek(board, {LEFT}) > 0 and fetch_add(board, {LEFT}, -1) > 0:
            args, piece = words_at(board[{ARGS}]), fetch_add(board, {LAST}, -1)
            fetch_max(board, {STATUS}, call_address(args[1], address_of(args, 4 + piece * args[3]), board[{SLOTS}]))
            fetch_add(board, {DONE}, 1)
            idle = 0
        else:
            give_way(board)
    return 0
""".format(**FIELDS, PATIENCE=PATIENCE)

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)  # releases the GIL


def _start_afresh() -> None:
    """Threads do not survive a fork, and one of them may have held the board."""
    global _pool, _helpers
    _board[:] = [0] * len(_board)
    _pool, _helpers = ThreadPoolExecutor(PIECES, "minigrad"), {}


def call_helpers() -> None:
    """Start those of the NUMBA_NUM_THREADS − 1 helpers that are not at the board."""
    from numba import config

    _board[FIELDS["PRESENT"]] = 1
    for number in range(min(config.NUMBA_NUM_THREADS, PIECES) - 1):  # type: ignore[attr-defined]
        if number not in _helpers or _helpers[number].done():
            with suppress(RuntimeError):  # the interpreter is exiting, and starts no more work
                _helpers[number] = _pool.submit(_KERNEL(cache.kernel(HELP)), _board, None)
                _helpers[number].add_done_callback(lambda _: _board.__setitem__(FIELDS["PRESENT"], 0))


_pool: ThreadPoolExecutor
_helpers: dict[int, Future[int]]
_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
