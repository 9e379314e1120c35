"""Parsing the benchmarks' index files, however an editor has saved them."""

import re
from pathlib import Path

from vireid._lists import read_lines, read_numbers, read_rows, read_text

__all__ = ["read_image_list", "read_lines", "read_numbers", "read_rows", "read_text"]

LISTED_IMAGE = re.compile(r"(.+\.[A-Za-z]\w*)(?:[\s,;\"']+\d+)?")


def read_image_list(path: Path) -> list[tuple[str, str, int]]:
    """Folder, file name and identity for each ``folder/identity/file label`` line.

    The label is specific to one split, so the identity is taken from the folder.
    """
    images = []
    for number, line in read_lines(path):
        match = LISTED_IMAGE.fullmatch(line)
        parts = re.split(r"[\\/]+", match[1].lstrip("\\/")) if match else []
        if len(parts) < 2 or not parts[-2].isdecimal() or ".." in parts:
            raise ValueError(
                f"{path}, line {number}: expected 'folder/identity number/image label', "
                f"got {line!r}"
            )
        images.append(("/".join(parts[:-1]), parts[-1], int(parts[-2])))
    return images
