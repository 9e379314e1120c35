"""NumPy files, whose headers are not trusted."""

import math
from typing import IO

import numpy as np

MAGIC = np.lib.format.MAGIC_PREFIX


def declared_size(file: IO[bytes], stored: int) -> tuple[int, int]:
    """The number of values in a .npy file of ``stored`` bytes, and their bytes; then rewind."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    count, held = math.prod(shape), stored - file.tell()
    if count * dtype.itemsize > held and not dtype.hasobject:
        raise ValueError(
            f"its header declares {dtype} of shape {shape}, {count * dtype.itemsize:,} bytes, "
            f"but {held:,} follow"
        )
    file.seek(0)
    return count, count * dtype.itemsize
