"""Parsing text lists, however an editor has saved them."""

import re
from pathlib import Path

SEPARATORS = " \t\N{NO-BREAK SPACE},;\"'"
# NumPy's savetxt and MATLAB's save -ascii write 6 as 6.0000000e+00.
DECIMAL = re.compile(r"\+?\d+(\.\d*)?([eE][+-]?\d+)?")
THOUSANDS = re.compile(r"""(?:^|["';\t])(\d,\d{3})(?:$|["';\t])""")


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
        # A spreadsheet's cell, unless the file holds nothing else.
        if (cell := THOUSANDS.search(line)) and (lines[1:] or cell[1] != line):
            raise ValueError(
                f"{path}, line {number}: {cell[1]!r} may be one number or two; "
                "remove the comma, or put a space after it"
            )
        fields = re.findall(rf"[^\s{SEPARATORS}]+", line)
        if wrong := [field for field in fields if not _is_whole(field)]:
            raise ValueError(f"{path}, line {number}: expected whole numbers, got {wrong[0]!r}")
        rows.append((number, [int(float(field)) for field in fields]))
    return rows


def read_numbers(path: Path) -> set[int]:
    """Every whole number in a file."""
    return {value for _, row in read_rows(path) for value in row}


def _is_whole(field: str) -> bool:
    return bool(DECIMAL.fullmatch(field)) and float(field).is_integer() and float(field) < 2**53
