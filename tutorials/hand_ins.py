"""Find what a class has handed in: whose each file is, and which lesson it answers."""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from tutorials.grading import Mistake, answer_cells, exercises, lessons

SUFFIXES = (".py", ".ipynb")
LITTER = ("__MACOSX", "__pycache__")
MOST_BYTES = 2**30  # that one archive may unpack to


@dataclass(frozen=True)
class HandIn:
    """A file. Its `name` starts from the class's folder and leads through archives; `path` is where it can be read."""

    name: str
    path: Path
    lesson: str | None = None
    fault: str = ""  # why it cannot be marked

    @property
    def student(self) -> str:
        """The name of the outermost folder, archive or file, less the lesson's in a file's."""
        first, slash, _ = self.name.partition("/")
        if slash:
            return re.sub(r"\.zip$", "", first, flags=re.IGNORECASE)
        stem = PurePosixPath(first).stem
        if not self.lesson:
            return stem
        number, topic = Path(self.lesson).stem.split("_", 1)
        return re.sub(rf"^{number}(_{topic})?[-_ ]+|[-_ ]+{number}(_{topic})?$", "", stem) or stem


def collect(source: Path, scratch: Path) -> list[HandIn]:
    """The files in a folder or an archive, and in the archives that it holds. Archives are unpacked under `scratch`."""
    folder = source if source.is_dir() else _unpacked(source, scratch)
    entries = [entry for entry in folder.iterdir() if _is_work(entry.name)]
    if not source.is_dir() and len(entries) == 1 and entries[0].is_dir():  # someone has zipped the class's folder
        folder = entries[0]
    found = []
    for name, path in _files(folder):
        if path.suffix.lower() != ".zip":
            found.append(_identified(name, path))
            continue
        try:
            inside = list(_files(_unpacked(path, scratch)))
        except Mistake as mistake:
            found.append(HandIn(name, path, fault=str(mistake)))
            continue
        found += [_identified(f"{name}/{inner}", file) for inner, file in inside] or [HandIn(name, path, fault="empty")]
    return found


def _is_work(name: str) -> bool:
    return not name.startswith(".") and name not in LITTER


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Without what tools leave behind, nor the graders in a copy of the handout, which bear the exercises' names."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and all(map(_is_work, name.parts)) and name.parts[-3:-1] != ("tutorials", "graders"):
            yield name.as_posix(), path


def _unpacked(archive: Path, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        with zipfile.ZipFile(archive) as opened:
            if sum(member.file_size for member in opened.infolist()) > MOST_BYTES:
                raise Mistake(f"it unpacks to more than {MOST_BYTES:,} bytes")
            opened.extractall(folder)  # which keeps every member inside the folder
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:  # the last for a password
        raise Mistake(f"it cannot be unpacked: {error}") from None
    return folder


def _identified(name: str, path: Path) -> HandIn:
    """Students rename files, so the lesson is the one whose exercises the file defines, and only then its name's."""
    if path.suffix.lower() not in SUFFIXES:
        return HandIn(name, path, fault="it is neither a Python file nor a notebook")
    try:
        is_notebook = path.suffix.lower() == ".ipynb"
        text = "\n".join(answer_cells(path).values()) if is_notebook else path.read_text("utf-8", errors="replace")
    except (Mistake, OSError) as error:
        return HandIn(name, path, fault=str(error))
    defined = set(re.findall(r"^(?:def |class )?(\w+) ?[(:=]", text, re.MULTILINE))
    scores = {lesson: (len(defined & _names(lesson)), Path(lesson).stem in path.stem) for lesson in lessons().values()}
    best = max(scores, key=scores.__getitem__)
    return HandIn(name, path, best if any(scores[best]) else None)


@cache
def _names(lesson: str) -> set[str]:
    return {item.name for item in exercises(lesson)}
