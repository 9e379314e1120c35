"""Parsing a table of images, as a spreadsheet saves it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vireid.data._layout import PART_WORDS, ROLES, letters, part_of, stated_part
from vireid.data._lists import read_text

HEADINGS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath"),
    "identity": ("identity", "id", "person", "personid", "pid"),
    "modality": ("modality",),
    "camera": ("camera", "cam", "cameraid", "camid", "cameraname", "cameras", "cams", "camids"),
    "shape": ("shape", "shapemap", "shapepath", "mask", "maskpath"),
    "split": ("split", "splits", "subset", "partition"),
}
MISSING = ("NaN", "nan", "n/a", "N/A", "#N/A", "NULL", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?")
FLAGS = {"0", "1", "2", "0.0", "1.0", "true", "false", "yes", "no", "y", "n", "x"}
REQUIRED = ("path", "identity", "modality")
HEADER_SEARCH_ROWS = 50
INVISIBLE = " \0\u200b\ufeff"  # pasted in with a name, these would make a second person of it


def read_table(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column; an optional cell may be empty."""
    text = read_text(path)
    delimiter, header_line, header = _find_header(path, text)
    rows = list(_body(path, text, delimiter, header_line, header))
    columns = _columns(header)
    columns |= _split_columns(path, header, rows, columns)
    for column, places in columns.items():
        if len(places) > 1:
            names = " and ".join(repr(header[place]) for place in places)
            raise ValueError(f"{path}, line {header_line}: {names} both name the {column} column")
    table = []
    for line, cells in rows:
        row = dict.fromkeys([*HEADINGS, "role"], "") | {
            c: cells[at] for c, (at,) in columns.items()
        }
        if empty := [column for column in REQUIRED if not row[column]]:
            raise ValueError(f"{path}, line {line}: the {empty[0]} cell is empty")
        if row["identity"] in MISSING:  # All such rows would become one person.
            raise ValueError(f"{path}, line {line}: expected an identity, got {row['identity']}")
        table.append((line, row))
    return table


def _body(
    path: Path, text: str, delimiter: str, header_line: int, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    width = max(place for place, cell in enumerate(header, 1) if cell)
    line = header_line
    try:
        for offset, cells in _rows("\n".join(text.split("\n")[header_line:]), delimiter, True):
            line = header_line + offset
            if not any(cells) or cells == header:
                continue
            if len(cells) > len(header) and any(cells[width:]):
                raise ValueError(
                    f"{path}, line {line}: expected {len(header)} cells, got {len(cells)}; "
                    f"put quotes around a cell that holds {delimiter!r}"
                )
            yield line, cells + [""] * len(header)
    except csv.Error as error:
        raise ValueError(f"{path}, after line {line}: malformed quotes ({error})") from error


def _split_columns(
    path: Path, header: list[str], rows: list[tuple[int, list[str]]], known: dict[str, list[int]]
) -> dict[str, list[int]]:
    """The columns that say who is tested and which pictures search, known by what they hold."""
    named = known.get("split", [])
    unknown = sorted(set(range(len(header))).difference(*known.values()))
    cells = {at: Counter(row[at].lower() for _, row in rows if row[at]) for at in named + unknown}
    parts = {at: {cell: p for cell in cells[at] if (p := stated_part([cell]))} for at in cells}
    roles = [at for at in cells if any(role == "query" for _, role in parts[at].values())]
    sets = [at for at in unknown if 2 * sum(cells[at][c] for c in parts[at]) > cells[at].total()]
    split = named or [at for at in sets if at not in roles] or sets or roles
    for at in unknown:
        words = re.findall("[a-z]+", header[at].lower())
        said = {part_of(word.removeprefix("is")) or word for word in words}
        unread = said & {*([] if roles else ROLES), *([] if split else [*PART_WORDS, "split"])}
        if unread and cells[at] and cells[at].keys() <= FLAGS:
            raise ValueError(
                f"{path}: the column {header[at]!r} seems to state a split; "
                "name it 'split', and fill it with train, val, test, query or gallery"
            )
    found = {"split": split, "role": roles if set(split).isdisjoint(roles) else []}
    return {column: places for column, places in found.items() if places}


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((rows.line_num, [cell.strip().strip(INVISIBLE) for cell in cells]) for cells in rows)


def _columns(header: list[str]) -> dict[str, list[int]]:
    """Where each known column is. Its own name outranks its synonyms."""
    words = list(map(letters, header))
    columns = {}
    for column, synonyms in HEADINGS.items():
        accepted = (column,) if column in words else synonyms
        if places := [place for place, word in enumerate(words) if word in accepted]:
            columns[column] = places
    return columns


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, line number and cells of the first row that names the required columns."""
    closest: list[str] = []
    for line, content in enumerate(islice(io.StringIO(text), HEADER_SEARCH_ROWS), 1):
        for delimiter in ",;\t|":
            _, cells = next(_rows(content[:10_000], delimiter, strict=False))
            found = [column for column in REQUIRED if column in _columns(cells)]
            if len(found) == len(REQUIRED):
                return delimiter, line, cells
            closest = max(closest, found, key=len)
    lacking = ", ".join(column for column in REQUIRED if column not in closest)
    raise ValueError(
        f"{path}: expected a header row with the columns path, identity and modality in the "
        f"first {HEADER_SEARCH_ROWS} lines; found no column for {lacking}"
    )
