"""The way from Python into a tape, through the C interfaces of Python and NumPy.

In Python, asking some thirty arrays for their addresses, and making as many for the results, takes longer than the
kernels of a small training step. So machine code does both.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache as memoized

import numpy as np

from minigrad.compiler.cpu import cache, ir, threads
from minigrad.compiler.cpu.ir import ARGS, FIRST, INT32, POSITION, SLOTS, Kernel, Pointer, Value, plumbing
from minigrad.core.graph import Spec

# Where an object's fields lie, in words from its address.
_HEADER = object.__basicsize__ // 8
_TYPE, _LENGTH, _ITEMS = _HEADER - 1, _HEADER, tuple.__basicsize__ // 8
_DATA, _FLAGS = _HEADER, _HEADER + 6
_PLAIN = 0x101  # NumPy's flags for C-contiguous and aligned
_TAKES_A_TUPLE = 1  # METH_VARARGS

# The words that describe a call to `enter`. Each result then has its dtype, its rank, and where its shape lies.
EVENT, _FRAME, _TAPE, _DRIVER, _NDARRAY, _NONE, _INPUTS, _OUTPUTS, _RESULTS = range(9)


def _locate(
    k: Kernel, items: Pointer, count: Value, ndarray: Value, slots: Pointer, refuse: Callable[[], None]
) -> None:
    for i in k.range("i", count):
        array = k.let("array", ir.pointer(items[i]))
        with k.when(array[_TYPE] != ndarray):
            refuse()
        with k.when(array[_FLAGS] & _PLAIN != _PLAIN):
            refuse()
        k.store(slots, i, array[_DATA])


@plumbing
def locate(k: Kernel) -> None:
    """Put addresses in slots. ARGS is a tuple: the type ndarray, then arrays. It fails at one that is not plain."""
    _locate(k, ARGS.at(_ITEMS + 1), ARGS[_LENGTH] - 1, ARGS[_ITEMS], SLOTS, lambda: k.leave(1))


@memoized
def locator() -> Callable[[tuple[object, ...], int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)(cache.address(locate()))


def plain(arrays: Sequence[np.ndarray | np.generic]) -> list[np.ndarray]:
    """The arrays as kernels can read them."""
    return [x if x.flags.num & _PLAIN == _PLAIN else x.copy() for x in map(np.asarray, arrays)]


@plumbing
def enter(k: Kernel) -> None:
    """A builtin function. Its `self` is the array that describes the call, and its second argument holds the inputs."""
    call, inputs = k.let("call", ir.pointer(ARGS[_DATA])), SLOTS
    slots = k.let("frame", ir.pointer(call[_FRAME]))

    def refuse() -> None:
        k.do(ir.call("python.Py_IncRef", call[_NONE], returns=None))
        k.leave(call[_NONE])

    with k.when(inputs[_LENGTH] != call[_INPUTS]):
        refuse()
    _locate(k, inputs.at(_ITEMS), call[_INPUTS], call[_NDARRAY], slots.at(FIRST), refuse)
    results = k.let("results", ir.call("python.PyList_New", call[_OUTPUTS]))
    with k.when(results == 0):
        k.leave(0)
    for j in k.range("j", call[_OUTPUTS]):
        dtype, rank, shape = (call[_RESULTS + 3 * j + field] for field in range(3))
        k.do(ir.call("python.Py_IncRef", dtype, returns=None))  # NumPy takes over a reference
        null, no_flags = ir.value(0), ir.value(0, INT32)
        arguments = call[_NDARRAY], dtype, rank.astype(INT32), call.at(shape), null, null, no_flags, null
        result = k.let("result", ir.call("numpy.PyArray_NewFromDescr", *arguments))
        with k.when(result == 0):  # out of memory, and the exception is set
            k.do(ir.call("python.Py_DecRef", results, returns=None))
            k.leave(0)
        k.do(ir.call("python.PyList_SetItem", results, j, result, returns=INT32))
        k.store(slots, FIRST + call[_INPUTS] + j, ir.pointer(result)[_DATA])
    k.store(slots, POSITION, 0)
    thread = k.let("thread", ir.call("python.PyEval_SaveThread"))
    k.store(call, EVENT, ir.call(call[_DRIVER], call[_TAPE], slots))
    k.do(ir.call("python.PyEval_RestoreThread", thread, returns=None))
    k.leave(results)


_NAME = ctypes.create_string_buffer(b"compiled")
_definition = (ctypes.c_int64 * 4)()  # a PyMethodDef, which must outlive its functions
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Entry:
    """`run(*inputs)` makes the results, and drives a tape to its end or first event, which is then `words[EVENT]`.

    It returns the list of results; or None, having done nothing, unless the inputs are so many plain arrays.
    """

    def __init__(self, tape: int, slots: int, inputs: int, results: Sequence[Spec]) -> None:
        self._results = results  # keeps the dtypes alive
        words = [0, slots, tape, cache.address(threads.drive()), id(np.ndarray), id(None), inputs, len(results)]
        shapes: list[int] = []
        for result in results:
            words += id(result.dtype), len(result.shape), _RESULTS + 3 * len(results) + len(shapes)
            shapes += result.shape
        call = np.array(words + shapes, np.int64)
        self.words = memoryview(call)  # type: ignore[arg-type]
        _definition[:3] = [ctypes.addressof(_NAME), cache.address(enter()), _TAKES_A_TUPLE]
        self.run: Callable[..., list[np.ndarray] | None] = _new_function(_definition, call, None)
