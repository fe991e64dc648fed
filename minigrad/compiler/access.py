"""How kernels reach memory and one another. Like those of `lanes`, these functions emit LLVM instructions."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from minigrad.compiler.lanes import BOOL, INT32, INT64, LANES, Lanes, call, element_type, where

I32, I64, VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()
SCRATCH_BYTES = 1 << 15  # it fits the first cache


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == BOOL else dtype


@dataclass
class Pointer:
    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype

    def at(self, index: Any) -> ir.Value:
        index = index.astype(INT64).lane() if isinstance(index, Lanes) else I64(index)
        return self.builder.gep(self.value, [index])

    def __getitem__(self, index: Any) -> Lanes:
        return Lanes.of(self.builder, self.builder.load(self.at(index)), _stored(self.dtype)).astype(self.dtype)


def operand(args: Pointer, slots: Pointer, position: Lanes, dtype: np.dtype) -> Pointer:
    """The array at a position among a call's arguments, which give it as a slot and a distance from that address."""
    # Every kernel starts here. Its loops are vectorized already; unrolling them would only slow down short rows.
    args.builder.function.attributes.add("optsize")
    address = slots[args[2 * position]] + args[2 * position + 1]
    pointer = args.builder.inttoptr(address.lane(), element_type(_stored(dtype)).as_pointer())
    return Pointer(args.builder, pointer, dtype)


def _positions(like: Lanes, dtype: np.dtype) -> Lanes:
    return like.holding(ir.Constant(ir.VectorType(element_type(dtype), LANES), list(range(LANES))), dtype)


def _mask(live: Lanes) -> Lanes:
    """Which lanes are among the first `live`."""
    return _positions(live, INT32) < where(live < LANES, live, LANES).astype(INT32)


def _transfer(array: Pointer, index: Lanes, live: Lanes, stride: Lanes | None, x: Lanes, writes: bool) -> ir.Value:
    """Load or store the first `live` lanes of a vector. `x` is what to store, or what the other lanes get."""
    builder, address, align = array.builder, array.at(index), array.dtype.itemsize

    def masked(kind: str, where: ir.Value, spelling: str) -> ir.Value:
        args = [where, I32(align), _mask(live).value]
        name = f"llvm.masked.{kind}.{x.suffix}.{spelling}"
        return (
            call(builder, name, VOID, x.value, *args) if writes else call(builder, name, x.value.type, *args, x.value)
        )

    if stride is not None:
        start = Lanes.of(builder, builder.ptrtoint(address, I64), INT64)
        addresses = (start + _positions(start, INT64) * (stride * align)).value
        pointers = builder.inttoptr(addresses, ir.VectorType(address.type, LANES))
        return masked("scatter" if writes else "gather", pointers, f"v{LANES}p0")
    # Without AVX-512 a mask is slow, so only the last vector of a row gets one.
    with builder.if_else((live >= LANES).lane(), likely=True) as (if_full, if_partial):
        with if_full:
            vector = builder.bitcast(address, x.value.type.as_pointer())
            full = builder.store(x.value, vector, align) if writes else builder.load(vector, align=align)
        with if_partial:
            partial = masked("store" if writes else "load", address, "p0")
    if writes:
        return x.value
    loaded = builder.phi(x.value.type)
    loaded.add_incoming(full, full.parent)
    loaded.add_incoming(partial, partial.parent)
    return loaded


def load(array: Pointer, index: Lanes, live: Lanes | None = None, stride: Lanes | None = None) -> Lanes:
    """One element, or a vector of which only the first `live` lanes are read; the others are 0."""
    if live is None:
        return array[index]
    zeros = live.astype(_stored(array.dtype)).constant(0).widened()
    return zeros.holding(_transfer(array, index, live, stride, zeros, writes=False)).astype(array.dtype)


def store(array: Pointer, index: Lanes, x: Lanes, live: Lanes | None = None, stride: Lanes | None = None) -> None:
    """Write one element, or the first `live` lanes of a vector."""
    x = x.astype(array.dtype).astype(_stored(array.dtype))
    if live is None:
        array.builder.store(x.lane(), array.at(index))
    else:
        _transfer(array, index, live, stride, x.widened(), writes=True)


def scratch(like: Pointer) -> Pointer:
    """An array of the same dtype and `SCRATCH_BYTES`, on the stack of the calling thread."""
    with like.builder.goto_entry_block():
        memory = like.builder.alloca(element_type(like.dtype), SCRATCH_BYTES // like.dtype.itemsize)
    memory.align = 64
    return Pointer(like.builder, memory, like.dtype)


def transpose(to: Pointer, at: Lanes, down: Lanes, source: Pointer, *block: Lanes) -> None:
    """Write a square of vectors: the transpose of the block (start, stride, rows, columns), with zeros around it."""
    start, stride, rows, columns = block
    vectors = [load(source, start + stride * i, where(rows > i, columns, 0)) for i in range(LANES)]
    half = LANES // 2
    orders = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # a riffle shuffle, repeated
        vectors = [x.shuffled(order, y) for x, y in zip(vectors[:half], vectors[half:]) for order in orders]
    for i, vector in enumerate(vectors):
        store(to, at + down * i, vector, rows.constant(LANES))


def spread(x: Lanes) -> Lanes:
    """One number in every lane."""
    return x.widened()


def blend(new: Lanes, old: Lanes, live: Lanes) -> Lanes:
    """`new` in the first `live` lanes, `old` in the others."""
    return where(_mask(live), new, old)


def fails(ok: Lanes, live: Lanes | None = None) -> ir.Value:
    """Whether one number, or any of the first `live` lanes, is false."""
    bad = ~ok if live is None else ~ok & _mask(live)
    bits = ok.builder.bitcast(bad.value, ir.IntType(bad.count))
    return ok.builder.icmp_unsigned("!=", bits, bits.type(0))


def prefetch(array: Any, index: Any) -> None:
    """In a kernel: start to fetch `array[index]` into the cache. Any index is safe."""
    address = array.builder.bitcast(array.at(index), ir.IntType(8).as_pointer())
    call(array.builder, "llvm.prefetch.p0", VOID, address, I32(0), I32(3), I32(1))


def address_of(array: Pointer, index: Lanes) -> ir.Value:
    return array.builder.ptrtoint(array.at(index), I64)


def words_at(address: Lanes) -> Pointer:
    return Pointer(address.builder, address.builder.inttoptr(address.lane(), I64.as_pointer()), INT64)


def peek(words: Pointer, index: Lanes) -> ir.Value:
    """A word that other threads write. Whatever they wrote before it is then visible too."""
    return words.builder.load_atomic(words.at(index), "acquire", 8)


def _atomic(operation: str) -> Callable[[Pointer, Lanes, Lanes], ir.Value]:
    """A change to a word that no other thread can come between. It returns the old value."""
    return lambda words, index, x: words.builder.atomic_rmw(operation, words.at(index), x.lane(), "seq_cst")


exchange, fetch_add, fetch_max = map(_atomic, ["xchg", "add", "max"])


def give_way(like: Pointer) -> None:
    """Let another thread have this core, if one is waiting for it."""
    call(like.builder, "SwitchToThread" if os.name == "nt" else "sched_yield", I32)


def call_address(function: Lanes, *args: Lanes | Pointer) -> ir.Value:
    """Call machine code with integers and addresses, and return its integer."""
    builder = function.builder
    values = [builder.ptrtoint(x.value, I64) if isinstance(x, Pointer) else x.lane() for x in args]
    signature = ir.FunctionType(I64, [I64] * len(values))
    return builder.call(builder.inttoptr(function.lane(), signature.as_pointer()), values)


def invoke(handle: Any) -> Any:
    """In a `native` function: run an exported function on its inputs. Returns 0 if it succeeded."""
    return call_address(handle[0], handle[1], handle[2], handle[0].constant(0))
