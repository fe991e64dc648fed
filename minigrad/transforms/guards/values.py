"""The guards of the things at which a walk ends: arrays, Tensors and States."""

from __future__ import annotations

from typing import Literal, NamedTuple

from minigrad.core.graph import BACKWARD, Frozen, Node
from minigrad.core.tensor import Tensor, handle_of
from minigrad.transforms.guards.checks import Guards, Ref
from minigrad.transforms.guards.contents import COMPARED_BYTES, SHARED_BYTES, checksum, sample

CHECKSUM_RATIO = 4  # an array up to so many times the size of the constants gets a checksum at each call


def tracking(node: Node) -> Literal["nothing", "backward", "transform"]:
    """What follows a value: nothing, `backward` alone, or a running transform."""
    tags = [tag for tag in node.tags if tag.live]
    return "nothing" if not tags else "backward" if tags == [BACKWARD] else "transform"


def same_shape(guards: Guards, ref: Ref) -> str:
    """The condition that an array or a node has its shape and dtype."""
    shape, dtype = guards.constant(ref.value.shape), guards.constant(ref.value.dtype)
    return f"{ref}.shape == {shape} and ({ref}.dtype is {dtype} or {ref}.dtype == {dtype})"


def same_node(guards: Guards, node: Ref) -> str:
    """The condition that a node is of the same kind, is tracked alike, and has a value."""
    kind = tracking(node.value)
    tags = f"{guards.constant(tracking)}({node}) == {kind!r}"
    if kind == "nothing":
        tags = f"(not {node}.tags or {tags})"
    flags = f"{node}.weak is {bool(node.value.weak)} and {node}.value is not None"
    return f"{same_shape(guards, node)} and {flags} and {tags}"


def guard_tensor(guards: Guards, ref: Ref) -> Ref:
    """Guard all of a Tensor but its value, which for a parameter is read at each call. Returns its node."""
    tensor: Tensor = ref.value
    node = guards.load(f"{ref}.node", tensor.node, ref.name)
    is_frozen = f"type({node}) is {guards.constant(Frozen)}"
    handle = handle_of(tensor.node)
    if tensor.node.value is None:  # an earlier trace has left it, so this one cannot compute with it
        guards.require(f"{node}.value is None", ref, of_value=False)
    elif handle is tensor:
        kind = is_frozen if type(tensor.node) is Frozen else f"{node}.owner is not None"
        guards.require(f"{kind} and {same_shape(guards, node)}", ref, of_value=False)
    elif handle is not None or type(tensor.node) is Frozen:  # a second handle to a parameter's node
        guards.require(f"{node}.order == {tensor.node.order}", ref)
    else:
        guards.require(f"{node}.owner is None and not {is_frozen} and {same_node(guards, node)}", ref, of_value=False)
    return node


def guard_state(guards: Guards, ref: Ref) -> None:
    kind = guards.constant(ref.value._kind)
    guards.require(f"{ref}._kind is {kind} and {ref}._array is not None", ref, of_value=False)


class Contents(NamedTuple):
    """What an array held before the trace."""

    whole: bytes | None
    sample: bytes

    @staticmethod
    def of(ref: Ref) -> Contents:
        size = ref.value.nbytes
        whole = ref.value.tobytes() if size <= COMPARED_BYTES else None
        return Contents(whole, sample(ref.value) if size > SHARED_BYTES else b"")

    def guard(self, guards: Guards, ref: Ref, is_shared: bool, constant_bytes: int) -> None:
        """`is_shared` says that compiled code reads the array in place. `constant_bytes` are those of the graph."""
        array = ref.value
        if self.whole is None or (is_shared and array.nbytes > SHARED_BYTES):
            same = f"{ref} is {guards.weakly(array)}"
            same += f" and {guards.constant(sample)}({ref}) == {guards.constant(self.sample)}"
            # Large constants were as a rule computed from this array, and each call goes through as much memory anyway.
            if constant_bytes * CHECKSUM_RATIO >= array.nbytes and array.dtype.kind in "biuf":
                same += f" and {guards.constant(checksum)}({ref}) == {checksum(array)}"
        elif array.flags.c_contiguous and array.dtype.kind in "biuf":
            same = f"{guards.constant(self.whole)}.startswith({ref})"  # this compares with no copy
        else:
            same = f"{ref}.tobytes() == {guards.constant(self.whole)}"
        guards.of_data.add(len(guards.subjects))
        guards.require(same, ref)
        if array.nbytes > SHARED_BYTES:  # so large a copy should not outlive the array
            guards.referents.append(array)
