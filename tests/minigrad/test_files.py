"""save and load: everything comes back exactly, and nothing damaged comes back at all."""

import json
import os
import subprocess
import sys
import zipfile
from collections import defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import Container

Pair = namedtuple("Pair", "left right")


class Net(Container):
    def __init__(self, seed, width=3, dtype=np.float32):
        rng = np.random.default_rng(seed)
        self.layers = [mg.Tensor(rng.normal(size=(2, width)), True, "w", dtype), mg.Tensor(rng.normal(size=width))]
        self.tied = self.layers[0]
        self.mean = rng.normal(size=2)
        self.activation = np.tanh


def everything():
    return {
        "plain": [None, True, "θ\n\0", 0, -3, 2**53 + 1, -(10**5000), 0.1, -0.0, 1e300, np.inf, -np.inf, np.nan],
        "keys": {1: "a", (2, "b"): (), None: [], 2.5: {}, "type": "array"},
        "pair": Pair(np.float32(1.5), np.bool_(True)),
        "arrays": (
            np.asfortranarray(np.arange(6.0).reshape(2, 3)),
            np.arange(10, dtype=">i2")[::-3],
            np.array(7, np.uint8),
            np.zeros((0, 3)),
            np.array([True, False]),
            np.array(["a", "θβ"]),
        ),
        "tensors": [mg.Tensor([1.0, np.nan], True, "w"), mg.Tensor([[1, 2]])],
    }


def assert_same(a, b):
    assert type(a).__name__ == type(b).__name__
    if isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, (list, tuple)):
        assert getattr(a, "_fields", None) == getattr(b, "_fields", None)
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif isinstance(a, mg.Tensor):
        assert_same((a.numpy(), a.requires_grad, a.name), (b.numpy(), b.requires_grad, b.name))
    elif isinstance(a, (np.ndarray, np.generic)):
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    else:
        assert repr(a) == repr(b) if isinstance(a, float) else a == b


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


def rewrite_header(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["minigrad.json"])
    change(header)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**members, "minigrad.json": json.dumps(header)}.items():
            archive.writestr(name, data)


def test_round_trip_to_the_exact_path(path):
    mg.save(str(path), everything())
    assert list(path.parent.iterdir()) == [path]
    assert_same(mg.load(path), everything())
    assert_same(mg.load(path, like=everything()), everything())


def test_a_file_of_version_1_still_loads():
    assert_same(mg.load(Path(__file__).parent / "data" / "version1.npz"), everything())


def test_a_large_array_comes_back_writable_and_numpy_reads_it_too(path):
    x = np.random.default_rng(0).normal(size=1_200_001)
    mg.save(path, x)
    assert_same(mg.load(path), x)
    assert mg.load(path).flags.writeable
    with np.load(path) as file:
        assert_same(file["arr_0"], x)


def test_a_module_loads_into_its_like(path):
    saved, like = Net(0), Net(1)
    mg.save(path, {"net": saved, "step": 3})
    assert list(mg.load(path)["net"]) == ["layers.0", "layers.1", "mean"]
    loaded = mg.load(path, like={"step": 0, "net": like})
    net = loaded["net"]
    assert loaded["step"] == 3 and type(net) is Net and net.tied is net.layers[0] and net.activation is np.tanh
    assert_same([net.layers, net.mean], [saved.layers, saved.mean])
    assert_same(like.layers, Net(1).layers)
    net.tied.sum().backward()
    assert np.all(net.layers[0].grad == 1)


def test_like_gives_classes_and_float_dtypes(path):
    mg.save(path, (mg.tree_map(lambda w: w.numpy(), Net(0)), Pair(1, 2), {"a": 1}))
    net, pair, counts = mg.load(path, like=(Net(1, dtype=np.float64), Pair(0, 0), defaultdict(int, a=0)))
    assert net.tied.requires_grad and net.tied.dtype == np.float64
    assert type(pair) is Pair and (counts["a"], counts["b"]) == (1, 0)


@pytest.mark.parametrize(
    "saved, like, message",
    [
        (Net(0), Net(0, width=4), r"'layers.0'.*\(2, 3\).*\(2, 4\)"),
        ({"mean": np.ones(2), "other": 1}, Net(0), "other.*layers.0"),
        ([1, 2], [1], "2 items"),
        ([1], Net(0), "list"),
        ({"a": [1.0]}, {"a": np.ones(1)}, "list"),
        (np.ones(2), np.arange(2), "float64"),
        (Pair(1, 2), namedtuple("Pair", "right left")(1, 2), "fields"),
    ],
)
def test_a_like_that_does_not_fit_is_refused(path, saved, like, message):
    mg.save(path, saved)
    with pytest.raises(ValueError, match=message):
        mg.load(path, like)


def test_no_truncation_or_bit_flip_loads_as_wrong_data(path):
    tree = {"w": np.arange(3.0), "b": np.arange(3.0) + 1, "k": 7}
    mg.save(path, tree)
    good = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for bit in range(8 * len(good)):
            bad = bytearray(good)
            bad[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(bad)
            try:
                loaded = mg.load(path)
            except ValueError as error:
                assert "damaged" in str(error)
            else:  # a field that nothing reads, such as a date
                assert_same(loaded, tree)
    path.write_bytes(good)
    for length in reversed(range(len(good))):
        os.truncate(path, length)
        with pytest.raises(ValueError, match="damaged"):
            mg.load(path)


def test_a_cut_file_does_not_load_as_a_file_that_it_holds(path):
    mg.save(path, "inner")
    inner = path.read_bytes()
    mg.save(path, np.frombuffer(inner, np.uint8))
    os.truncate(path, path.read_bytes().index(inner) + len(inner))
    with pytest.raises(ValueError, match="damaged"):
        mg.load(path)


@pytest.mark.parametrize("entry", [{"shape": [10**14]}, {"shape": [2]}, {"dtype": "|O"}, {"crc32": 0}])
def test_a_header_that_disagrees_with_its_arrays_is_refused(path, entry):
    mg.save(path, np.arange(3.0))
    rewrite_header(path, lambda header: header["arrays"][0].update(entry))
    with pytest.raises(ValueError, match="damaged"):
        mg.load(path)


def test_missing_foreign_and_newer_files(path):
    with pytest.raises(FileNotFoundError):
        mg.load(path)
    with open(path, "wb") as file:
        np.savez(file, np.ones(2))
    with pytest.raises(ValueError, match="not a minigrad file"):
        mg.load(path)
    mg.save(path, 1)
    rewrite_header(path, lambda header: header.update(version=2, tree={"type": "unheard of"}))
    with pytest.raises(ValueError, match="newer"):
        mg.load(path)


@pytest.mark.parametrize("value", [len, {1}, np.array([None]), np.ma.masked_array([1.0], [True])])
def test_what_cannot_be_saved_is_named(path, value):
    with pytest.raises(TypeError, match="'a.1'"):
        mg.save(path, {"a": [0, value]})
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("error", [OSError("no space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["numpy.lib.format.write_array", "os.fsync", "os.replace"])
def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch, step, error):
    def fail(*args, **kwargs):
        raise error

    mg.save(path, "old")
    monkeypatch.setattr(step, fail)
    with pytest.raises(type(error)):
        mg.save(path, np.ones(3))
    assert mg.load(path) == "old" and list(path.parent.iterdir()) == [path]


def test_saving_follows_a_link_and_keeps_permissions(path):
    mg.save(path, 1)
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    mg.save(link, 2)
    assert mg.load(path) == 2 and link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="no folder"):
        mg.save(path.parent / "absent" / "file", 1)
    with pytest.raises(OSError, match="is a folder"):
        mg.save(path.parent, 1)


def test_a_save_removes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    path, other = tmp_path / "run[1].npz", tmp_path / ".run[1].npz.notes.tmp"
    other.touch()
    script = (
        "import os, sys, minigrad as mg; os.fsync = lambda _: print(flush=True) or input(); mg.save(sys.argv[1], 1)"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()  # it is now in the middle of its save
        mg.save(path, 2)
        assert len(os.listdir(tmp_path)) == 3
        child.kill()
    mg.save(path, 3)
    assert set(tmp_path.iterdir()) == {path, other} and mg.load(path) == 3


def test_a_save_writes_through_the_descriptor_that_it_locked(path, monkeypatch):
    """A CIFS share refuses writes to a locked file through any other, and may flush no folder."""
    locked, flushed = [], []

    def fsync(descriptor):
        if flushed:
            raise OSError("invalid argument")
        flushed.append(descriptor)

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", lambda file, kind: locked.append(file.fileno()))
    monkeypatch.setattr(os, "fsync", fsync)
    mg.save(path, 1)
    assert locked == flushed and mg.load(path) == 1


def test_threads_may_save_to_one_path(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: mg.save(tmp_path / "x", k), range(60)))
    assert os.listdir(tmp_path) == ["x"] and mg.load(tmp_path / "x") in range(60)
