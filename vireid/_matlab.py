"""MATLAB files."""

import math
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np

from vireid._files import StrPath
from vireid._memory import check_fits, naming_memory_errors

V5_MARKS = (b"\0\1IM", b"\1\0MI")
# Cells and structures hold a pointer for each item; a sparse matrix stores few of its own.
ITEM_BYTES = {"sparse": 0, "logical": 1, "int8": 1, "uint8": 1, "int16": 2, "uint16": 2}
ITEM_BYTES |= {"char": 4, "single": 4, "int32": 4, "uint32": 4}


def is_matlab(path: StrPath) -> bool:
    """Whether a file starts as MATLAB's do, whatever its name."""
    with Path(path).open("rb") as file:
        head = file.read(128)
    if head.startswith(b"PK") or len(head) < 20:
        return False
    # Version 4 has no signature: it starts with a type code, two sizes and a complex flag.
    headers = (struct.unpack_from(f"{order}4I", head) for order in "<>")
    is_v4 = any(code < 5000 and is_complex < 2 for code, _, _, is_complex in headers)
    return is_v4 or head.startswith(b"MATLAB") or head[124:] in V5_MARKS


def read_mat(path: StrPath, *required: str) -> dict[str, np.ndarray]:
    """The variables of a .mat file, which must include ``required``."""
    from scipy.io import loadmat  # Slow to import, and seldom needed.

    check_fits(path, max(Path(path).stat().st_size, _declared_bytes(path)))
    with Path(path).open("rb") as file, naming_memory_errors(path):
        try:
            content = loadmat(file)
        except MemoryError:
            raise
        except NotImplementedError as error:
            raise ValueError(f"{path} is a MATLAB 7.3 file; save it again with -v7") from error
        except Exception as error:  # SciPy reports damage with a dozen exception types.
            raise ValueError(f"{path} is not a whole MATLAB file ({error})") from error
    variables = {name: value for name, value in content.items() if not name.startswith("__")}
    require_variables(path, variables, *required)
    return variables


def _declared_bytes(path: StrPath) -> int:
    from scipy.io import whosmat

    with Path(path).open("rb") as file, suppress(Exception):  # Reading will name the damage.
        listed = whosmat(file, chars_as_strings=False)
        return sum(
            math.prod(map(int, shape)) * ITEM_BYTES.get(kind, 8) for _, shape, kind in listed
        )
    return 0


def require_variables(path: StrPath, variables: dict[str, np.ndarray], *required: str) -> None:
    """Name whichever of ``required`` the file lacks."""
    if missing := [name for name in required if name not in variables]:
        raise ValueError(
            f"{path} lacks {', '.join(missing)}; it holds {', '.join(variables) or 'nothing'}"
        )
