"""The clock in machine code, and by it the answer to Ctrl-C.

Python runs a signal's handler only when it is asked to. So loops call `poll`, which asks a few times a second. If a
handler raises, `poll` keeps the exception and returns INTERRUPTED, to all threads that work on the same call.
"""

from __future__ import annotations

import ctypes
import sys
import time
from functools import cache

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.ir import INT32, INT64, SIGNALS, SLOTS, THREADS, Kernel, Value, atomic

INTERRUPTED = 1 << 40  # a status far above those of errors
PERIOD = 0.2  # seconds. Asking takes the GIL, which a busy thread gives up only after 5 ms
# The record of a call: when to ask next, the status, and three words that hold the exception.
DUE, STATUS, EXCEPTION = range(3)
Record = ctypes.c_int64 * 5

_CLOCK = getattr(time, "CLOCK_MONOTONIC_RAW" if sys.platform == "darwin" else "CLOCK_MONOTONIC", 0)


@cache
def ticks_a_second() -> int:
    rate = ctypes.c_int64(10**9)
    if sys.platform == "win32":
        ctypes.windll.kernel32.QueryPerformanceFrequency(ctypes.byref(rate))
    return rate.value


def now(k: Kernel) -> Value:
    """The time in ticks."""
    parts = k.local("clock", INT64, 2)
    if sys.platform == "win32":
        k.do(ir.call("QueryPerformanceCounter", parts, returns=None))
        return k.let("now", parts[0])
    k.do(ir.call("clock_gettime", ir.value(_CLOCK, INT32), parts, returns=None))
    return k.let("now", parts[0] * 10**9 + parts[1])


def poll(k: Kernel) -> Value:
    """0, or INTERRUPTED. A helper thread, whose slot THREADS is 0, only looks at what the caller's thread found."""
    record = k.let("record", ir.pointer(SLOTS[SIGNALS]))
    with k.when((SLOTS[THREADS] > 0) & (record[STATUS] == 0)):
        time = now(k)
        with k.when(time > record[DUE]):
            k.store(record, DUE, time + int(PERIOD * ticks_a_second()))
            gil = k.let("gil", ir.call("python.PyGILState_Ensure", returns=INT32))
            with k.when(ir.call("python.PyErr_CheckSignals", returns=INT32) != 0):
                k.do(ir.call("python.PyErr_Fetch", *(record.at(EXCEPTION + i) for i in range(3)), returns=None))
                k.do(atomic("xchg", record.at(STATUS), INTERRUPTED))
            k.do(ir.call("python.PyGILState_Release", gil, returns=None))
    return k.let("interrupted", atomic("load", record.at(STATUS)))


def reraise(record: ctypes.Array[ctypes.c_int64]) -> None:
    """Raise the exception that `poll` kept."""
    record[STATUS] = 0
    ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, record[EXCEPTION:]))
