"""Writing files without ever leaving half of one, and reading text."""

import glob
import json
import os
import re
import stat
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from vireid._utils import StrPath

ACCESS_LIST = "system.posix_acl_access"
SEPARATORS = " \t\N{NO-BREAK SPACE},;\"'"
WHOLE = re.compile(r"\+?\d{1,15}(\.\d*)?([eE]\+?0*\d)?")  # NumPy and MATLAB write 6 as 6.00e+00.
THOUSANDS = re.compile(r"""(?:^|["';\t])(\d,\d{3})(?:$|["';\t])""")


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` only once it is whole and on disk.

    Nobody may read it, even as a draft, who could not read the file that it replaces.
    """
    if Path(path).is_char_device() or Path(path).is_fifo():  # Such as /dev/null or /dev/stdout.
        with Path(path).open("wb") as file:
            yield file
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        replaces = target.is_file()
        # Access is checked on opening, so a draft must be closed to others from its first moment.
        mode = target.stat().st_mode & 0o600 if replaces else 0o666
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            if replaces:
                _copy_access(target, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"could not write ({error.strerror})", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(source: Path, descriptor: int) -> None:
    """Copy the owner, group, access list and mode, as far as the user and file system may."""
    if sys.platform == "win32":
        return
    old = source.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode, same_group = stat.S_IMODE(old.st_mode), os.fstat(descriptor).st_gid == old.st_gid
    if not same_group:  # The new group's members get only what everybody had.
        common = mode >> 3 & mode & 0o7
        mode = mode & 0o700 | common << 3 | common
    if sys.platform == "linux":
        with suppress(OSError):
            os.removexattr(descriptor, ACCESS_LIST)  # Inherited from the folder.
        if same_group:
            with suppress(OSError):
                os.setxattr(descriptor, ACCESS_LIST, os.getxattr(source, ACCESS_LIST))
    with suppress(OSError):
        os.fchmod(descriptor, mode)


def remove_drafts(path: Path) -> None:
    """Delete what killed writers of ``path`` left. Call it only while holding that file's lock."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        draft.unlink()


def has_locks(folder: Path) -> bool:
    """Lustre and some NFS mounts have none. A marker file would outlive a killed job there."""
    with tempfile.TemporaryFile(dir=folder) as file, suppress(OSError):
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH)
        return True
    return False


def stamp_of(archive: Path) -> tuple[int, ...] | None:
    """What changes with a zip archive's content, whose checksums are at its end; None if absent.

    Times and inode numbers will not do: ``touch``, or a network drive, changes them too.
    """
    with suppress(FileNotFoundError), archive.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 2**20))
        return size, zlib.crc32(file.read())
    return None


def write_json(path: StrPath, content: Any) -> None:
    """Write ``content`` atomically as UTF-8 JSON."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n")


def check_version(path: StrPath, found: object, latest: int) -> None:
    """Refuse a file whose format version this release does not know."""
    if found not in list(range(1, latest + 1)):
        raise ValueError(
            f"{path}: expected a format version up to {latest}, got {found!r}; "
            "a file from a newer vireid needs that release or a later one"
        )


def read_text(path: Path) -> str:
    """The text of a UTF-8 file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: expected UTF-8 text; save the file as UTF-8 "
            '("CSV UTF-8" in a spreadsheet)'
        ) from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that is not blank, with its number, less separators at either end."""
    stripped = (line.strip(SEPARATORS) for line in read_text(path).split("\n"))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    if not lines:
        raise ValueError(f"{path} is empty")
    return lines


def read_rows(path: Path) -> list[tuple[int, list[int]]]:
    """The whole numbers on each line, with the line's number."""
    rows, lines = [], read_lines(path)
    for number, line in lines:
        # A spreadsheet writes 1024 as "1,024". If it is all that the file holds, it is two numbers.
        if (cell := THOUSANDS.search(line)) and (lines[1:] or cell[1] != line):
            raise ValueError(
                f"{path}, line {number}: {cell[1]!r} may be one number or two; "
                "remove the comma, or put a space after it"
            )
        fields = re.findall(rf"[^\s{SEPARATORS}]+", line)
        if wrong := [one for one in fields if not WHOLE.fullmatch(one) or float(one) % 1]:
            raise ValueError(f"{path}, line {number}: expected whole numbers, got {wrong[0]!r}")
        rows.append((number, [int(float(field)) for field in fields]))
    return rows


def read_numbers(path: Path) -> set[int]:
    """Every whole number in a file."""
    return {value for _, row in read_rows(path) for value in row}
