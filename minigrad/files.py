"""Saving trees: an `.npz` whose first member is a JSON header. docs/reference/files.md describes the format."""

from __future__ import annotations

import copy
import glob
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections import namedtuple
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from minigrad.core.tensor import Tensor
from minigrad.core.trees import Container, dotted, flatten
from minigrad.named_arrays import as_scalar, named_arrays, number_places, replaced
from minigrad.transforms.state import State

if os.name == "posix":
    import fcntl

VERSION = 1
HEADER = "minigrad.json"
_KINDS = "biufcUSMm"  # dtypes whose elements are plain bytes: no objects, no records
_CHUNK = 1 << 22


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a tree of dicts, lists, tuples, modules, Tensors, States, arrays, numbers, strings and None to `path`.

    The write is atomic: whatever goes wrong, the path holds the old file or the new one, whole.
    """
    arrays: list[tuple[str, np.ndarray]] = []
    encoded = _encode(tree, (), arrays)
    entries = [
        {"name": name, "shape": array.shape, "dtype": array.dtype.str, "crc32": zlib.crc32(_bytes_of(array))}
        for name, array in arrays
    ]
    header = json.dumps({"version": VERSION, "tree": encoded, "arrays": entries}, allow_nan=False)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), header)
        for number, (_, array) in enumerate(arrays):
            with archive.open(f"arr_{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote, running no code from the file. A damaged, foreign or newer file raises ValueError.

    A module comes back as a dict of its arrays by name, and a State as an array. With `like`, a tree such as the
    one that was saved, names and shapes are checked and the result has like's classes and float dtypes; `like`
    itself is not changed.
    """
    with open(path, "rb") as file:
        if file.read(30 + len(HEADER))[30:] != HEADER.encode():  # where a zip file names its first member
            raise ValueError(f"{path} is not a minigrad file, or its beginning is damaged")
        try:
            archive = zipfile.ZipFile(file)
            header = _read_header(archive)
            if (version := header["version"]) <= VERSION:
                tree = _decode(header["tree"], _read_arrays(archive, header["arrays"], os.fstat(file.fileno()).st_size))
        except MemoryError:
            raise
        except Exception as error:  # zipfile alone has half a dozen ways to fail on bad bytes
            raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from error
    if version > VERSION:
        raise ValueError(f"{path} has the newer format {version}, and this minigrad reads up to {VERSION}; upgrade it")
    return tree if like is None else _fit(tree, like, ())


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once all of it is on the disk."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is a folder or a device")
    prefix = f".{target.name[:50]}."
    _remove_leftovers(target.parent, prefix)
    with _temporary(target.parent, prefix) as (temporary, file):
        if target.exists():
            with suppress(PermissionError):  # a network share may have no modes to set
                shutil.copymode(target, temporary)
        yield file
        file.flush()
        os.fsync(file.fileno())
        if os.name != "posix":  # Windows cannot rename an open file
            file.close()
        os.replace(temporary, target)
    with suppress(OSError):  # the rename must reach the disk too, where a folder can be opened and flushed
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _temporary(folder: Path, prefix: str) -> Iterator[tuple[Path, IO[bytes]]]:
    """A new open file, locked while it is in use. The system drops the lock of a process that is killed.

    On a CIFS share only the descriptor that holds the lock can write. Windows needs none: it removes no open file.
    """
    while True:
        path = folder / f"{prefix}{secrets.token_hex(4)}.tmp"
        try:
            with open(path, "xb") as file:
                if os.name == "posix":
                    with suppress(OSError):  # a file system without locks, where no save can remove it either
                        fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # or another save took it for a leftover, just before it was locked
                    yield path, file
                    return
        except BaseException:
            path.unlink(missing_ok=True)
            raise


def _remove_leftovers(folder: Path, prefix: str) -> None:
    """Remove the temporary files of saves that were killed: those that nobody has locked."""
    for path in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.tmp"):
        with suppress(OSError), ExitStack() as held:
            if os.name == "posix":
                fcntl.flock(held.enter_context(open(path, "rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()


def _bytes_of(array: np.ndarray) -> Any:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def _where(place: tuple[Any, ...]) -> str:
    return repr(dotted(place)) if place else "the top level"


def _encode(x: Any, place: tuple[Any, ...], arrays: list[tuple[str, np.ndarray]]) -> Any:
    """A tree as JSON. What JSON lacks is an object with a "type"; arrays go into `arrays` and leave their number."""
    if x is None or type(x) in (bool, str) or (type(x) in (int, float) and abs(x) < 2**53):
        return x
    if type(x) in (int, float):
        return {"type": type(x).__name__, "hex": hex(x) if type(x) is int else x.hex()}
    if isinstance(x, State):
        return _encode(x.value.numpy(), place, arrays)
    if isinstance(x, Tensor):
        data = _encode(x.numpy(), place, arrays)
        return {"type": "tensor", "data": data, "requires_grad": x.requires_grad, "name": x.name}
    if isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in _KINDS and not np.ma.isMaskedArray(x):
        arrays.append((dotted(place), np.asarray(x, order="C")))
        return {"type": "array" if isinstance(x, np.ndarray) else "scalar", "number": len(arrays) - 1}
    if isinstance(x, Container):
        return _encode(_arrays_by_name(x), place, arrays)
    if isinstance(x, dict):
        items = [[_encode(key, place, arrays), _encode(value, (*place, key), arrays)] for key, value in x.items()]
        return {"type": "dict", "items": items}
    if isinstance(x, (list, tuple)):
        fields = getattr(x, "_fields", None)
        items = [_encode(value, (*place, key), arrays) for key, value in zip(fields or range(len(x)), x)]
        if fields is not None:
            return {"type": "namedtuple", "name": type(x).__name__, "fields": fields, "items": items}
        return items if isinstance(x, list) else {"type": "tuple", "items": items}
    what = type(x).__name__ + (f" of dtype {x.dtype}" if isinstance(x, np.ndarray) else "")
    raise TypeError(
        f"cannot save the {what} at {_where(place)}: a file holds dicts, lists, tuples, modules, Tensors, numbers, "
        "strings, None, and plain arrays of numbers, booleans or text"
    )


def _arrays_by_name(module: Container) -> dict[str, Any]:
    values = {name: x.value if isinstance(x, State) else x for name, x in named_arrays(module).items()}
    return {name: x.numpy() if isinstance(x, Tensor) else x for name, x in values.items()}


def _read_header(archive: zipfile.ZipFile) -> Any:
    members = archive.infolist()
    # A file cut short may happen to end in another archive that one of its arrays held.
    if members[0].header_offset or any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("its members are not laid out as they were written")
    return json.loads(archive.read(HEADER))


def _read_arrays(archive: zipfile.ZipFile, entries: list[dict[str, Any]], room: int) -> list[np.ndarray]:
    arrays = []
    for number, entry in enumerate(entries):
        dtype, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
        size = math.prod(shape) * dtype.itemsize
        if dtype.kind not in _KINDS or not dtype.itemsize or not 0 <= size <= room:
            raise ValueError(f"the file cannot hold an array of shape {shape} and dtype {dtype}")
        room -= size
        arrays.append(np.empty(shape, dtype))
        memory = _bytes_of(arrays[-1])
        info = archive.getinfo(f"arr_{number}.npy")
        with archive.open(info) as member:
            member.read(info.file_size - size)  # the .npy preamble, which is there for np.load
            for start in range(0, size, _CHUNK):
                memory[start : start + _CHUNK] = np.frombuffer(member.read(_CHUNK), np.uint8)
        if zlib.crc32(memory) != entry["crc32"]:
            raise ValueError(f"the array {entry['name']!r} does not match its checksum")
    return arrays


def _decode(x: Any, arrays: list[np.ndarray]) -> Any:
    match x:
        case list():
            return [_decode(item, arrays) for item in x]
        case {"type": "tuple", "items": items}:
            return tuple(_decode(items, arrays))
        case {"type": "namedtuple", "name": name, "fields": fields, "items": items}:
            return namedtuple(name, fields, rename=True)(*_decode(items, arrays))  # it admits only identifiers
        case {"type": "dict", "items": items}:
            return dict(_decode(items, arrays))
        case {"type": "int", "hex": digits}:
            return int(digits, 16)
        case {"type": "float", "hex": digits}:
            return float.fromhex(digits)
        case {"type": "array", "number": number}:
            return arrays[number]
        case {"type": "scalar", "number": number}:
            return arrays[number][()]
        case {"type": "tensor", "data": data, "requires_grad": requires_grad, "name": name}:
            return Tensor(_decode(data, arrays), requires_grad, name)
        case dict():
            raise ValueError(f"unknown entry {x}")
    return x


def _fit(saved: Any, like: Any, place: tuple[Any, ...]) -> Any:
    """What the file holds at one place, in the form of `like`."""
    if isinstance(like, Container):
        return _fit_module(saved, like, place)
    if isinstance(like, State):
        return like.holding(_fit(saved, like.value, place).astype(like.dtype))
    if isinstance(like, (dict, list, tuple)):
        if not isinstance(saved, dict if isinstance(like, dict) else (list, tuple)):
            raise _mismatch(place, f"a {type(saved).__name__}", f"a {type(like).__name__}")
        return _fit_dict(saved, like, place) if isinstance(like, dict) else _fit_sequence(saved, like, place)
    if like is None:  # a blank, such as an optimizer's state before its first step
        return saved
    if isinstance(saved, (dict, list, tuple)) or saved is None:
        raise _mismatch(place, f"a {type(saved).__name__}", f"a {type(like).__name__}")
    if np.shape(saved) != np.shape(like):
        raise _mismatch(place, f"shape {np.shape(saved)}", f"shape {np.shape(like)}")
    if not isinstance(like, (Tensor, np.ndarray)):
        return saved
    array = saved.numpy().copy() if isinstance(saved, Tensor) else np.asarray(saved)
    if array.dtype.kind != like.dtype.kind:
        raise _mismatch(place, f"dtype {array.dtype}", f"dtype {like.dtype}")
    if like.dtype.kind == "f":
        array = array.astype(like.dtype, copy=False)
    return Tensor(array, like.requires_grad, like.name) if isinstance(like, Tensor) else array


def _fit_module(saved: Any, like: Container, place: tuple[Any, ...]) -> Container:
    """A number that the file lacks stays like's, since only NumPy's scalars are saved, and older files have none."""
    if not isinstance(saved, dict):
        raise _mismatch(place, f"a {type(saved).__name__}", f"a {type(like).__name__}")
    own, numbers = _arrays_by_name(like), number_places(like)
    without_numbers = lambda named: {name: x for name, x in named.items() if name not in numbers}
    arrays = _fit(without_numbers(saved), without_numbers(own), place)
    leaves, structure = flatten(like, buffers=True)
    module = structure.build(_fit(x, old, place) for x, old in zip(arrays.values(), leaves))
    for name in numbers.keys() & saved.keys():
        replaced(module, numbers[name], as_scalar(name, saved[name], own.get(name)))
    return module


def _fit_dict(saved: Any, like: dict[Any, Any], place: tuple[Any, ...]) -> Any:
    saved = {key: None for key, blank in like.items() if blank is None} | saved  # an older file may lack a blank
    if saved.keys() != like.keys():
        extra, missing = [key for key in saved if key not in like], [key for key in like if key not in saved]
        raise _mismatch(place, f"the extra names {extra}", f"the extra names {missing}")
    result = copy.copy(like)
    for key, old in like.items():
        result[key] = _fit(saved[key], old, (*place, key))
    return result


def _fit_sequence(saved: Any, like: Any, place: tuple[Any, ...]) -> Any:
    keys = getattr(like, "_fields", range(len(like)))
    if len(saved) != len(like):
        raise _mismatch(place, f"{len(saved)} items", f"{len(like)}")
    if hasattr(like, "_fields") and getattr(saved, "_fields", keys) != keys:
        raise _mismatch(place, f"the fields {saved._fields}", f"{keys}")
    items = [_fit(x, old, (*place, key)) for key, x, old in zip(keys, saved, like)]
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def _mismatch(place: tuple[Any, ...], found: str, wanted: str) -> ValueError:
    return ValueError(f"at {_where(place)} the file has {found}, but `like` has {wanted}")
