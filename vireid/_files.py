"""Writing files without ever leaving half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` only once it is whole and on disk."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"could not write ({error.strerror})", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: StrPath, content: Any) -> None:
    """Write ``content`` atomically as UTF-8 JSON."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n")


def check_version(path: StrPath, found: object, supported: int) -> None:
    """Refuse a file whose format version this release does not know."""
    if found != supported:
        raise ValueError(
            f"{path}: expected format version {supported}, got {found!r}; "
            "a file from a newer vireid needs that release or a later one"
        )
