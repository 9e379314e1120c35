"""Writing files without ever leaving half of one."""

import json
import os
import stat
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

StrPath = str | os.PathLike[str]
ACCESS_LIST = "system.posix_acl_access"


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
