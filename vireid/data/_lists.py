"""Parsing the benchmarks' index files, however an editor has saved them."""

import re
from pathlib import Path

SEPARATORS = " \t,;\"'"
LISTED_IMAGE = re.compile(r"(.+\.[A-Za-z]\w*)(?:[\s,;\"']+\d+)?")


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
    rows = []
    for number, line in read_lines(path):
        fields = re.split(f"[{SEPARATORS}]+", line)
        if wrong := [field for field in fields if not field.isdecimal()]:
            raise ValueError(f"{path}, line {number}: expected whole numbers, got {wrong[0]!r}")
        rows.append((number, [int(field) for field in fields]))
    return rows


def read_numbers(path: Path) -> set[int]:
    """Every whole number in a file."""
    return {value for _, row in read_rows(path) for value in row}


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
