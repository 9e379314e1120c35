"""What the folder names of a user's tree, or the cells of their table, say about each picture.

A tree is ``<modality>/<identity>/<camera>`` or ``<identity>/<modality>/<camera>``, where the camera
is optional. A level that holds only words such as train and test may stand anywhere among those.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from vireid._utils.files import read_text
from vireid.data.datasets.records import Modality

MODALITY_WORDS: dict[Modality, tuple[str, ...]] = {
    "visible": ("visible", "vis", "rgb", "color", "colour"),
    "infrared": ("infrared", "ir", "nir", "nearinfrared", "thermal", "tir", "swir", "mwir", "lwir"),
}
PART_WORDS = {
    "train": ("train", "training", "trainval", "boundingboxtrain"),
    "val": ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout"),
    "test": ("test", "testing", "boundingboxtest"),
    "query": ("query", "queries", "probe", "probes"),
    "gallery": ("gallery",),
}
ROLES = ("query", "gallery")
MODALITY_HELP = "; ".join(f"{kind}: {', '.join(words)}" for kind, words in MODALITY_WORDS.items())
CAMERA_NAME = re.compile(r"cam(era)?[\W_]*\d+", re.IGNORECASE)
HEADINGS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath"),
    "identity": ("identity", "id", "person", "personid", "pid"),
    "modality": ("modality",),
    "camera": ("camera", "cam", "cameraid", "camid"),
    "shape": ("shape", "shapemap", "shapepath", "mask", "maskpath"),
    "split": ("split",),
    "tracklet": ("tracklet",),
}
REQUIRED = ("path", "identity", "modality")
MISSING = {"NaN", "nan", "n/a", "N/A", "#N/A", "NULL", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?"}
MISSING |= {"unknown", "Unknown", "UNKNOWN", "NA", "<NA>", "-1", "-1.0", "None", "none", "null"}
HEADER_SEARCH_ROWS = 50
INVISIBLE = " \0\u200b\ufeff"  # pasted in with a name, these would make a second person of it

Names = tuple[str, ...]
Part = tuple[str, str | None]  # The set of people, and the picture's role in it.


def _letters(word: str) -> str:
    return re.sub(r"[\W_]", "", word.casefold())


@cache
def modality_of(word: str) -> Modality | None:
    return next((kind for kind, words in MODALITY_WORDS.items() if _letters(word) in words), None)


@cache
def part_of(word: str) -> str | None:
    plain = re.sub("(set|split|data)$", "", _letters(word))
    return next((part for part, words in PART_WORDS.items() if plain in words), None)


@cache
def words_in(name: str) -> Names:
    """``test_query`` and ``train_rgb`` say what two levels of folders would."""
    words = tuple(re.split(r"[\W_]+", name))
    parts = [part for word in words if (part := part_of(word))]
    # Each word must say something else: the set, the role or the modality.
    kinds = len({part in ROLES for part in parts}) + any(map(modality_of, words))
    return words if kinds == len(words) else (name,)


def stated_part(names: Iterable[str]) -> Part | None:
    """What these names say together, as ``val/query`` does. Of two sets, the later is meant."""
    parts = [part for name in names for word in words_in(name) if (part := part_of(word))]
    sets = ["test", *(part for part in parts if part not in ROLES)]
    return (sets[-1], next((part for part in parts if part in ROLES), None)) if parts else None


def read_layout(
    root: Path, folders: Sequence[Path]
) -> Iterator[tuple[Part | None, str, Modality, str]]:
    """The part, identity, modality and camera of each folder of pictures under ``root``."""
    paths = [sum(map(words_in, folder.relative_to(root).parts), ()) for folder in folders]
    parts, paths = _without_split_levels(paths)
    # A person may be called "Ir", so the level with more modality words decides.
    level = max((0, 1), key=lambda at: sum(bool(p[1:] and modality_of(p[at])) for p in paths))
    cameras_first = all(path[2:] and CAMERA_NAME.fullmatch(path[1 - level]) for path in paths)
    for folder, part, path in zip(folders, parts, paths, strict=True):
        modality = modality_of(path[level]) if path[1:] else None
        if modality is None:
            raise ValueError(
                f"{folder} holds images but does not fit <modality>/<identity>/ or "
                f"<identity>/<modality>/ under {root}; a CSV file can list any layout. "
                f"Modality words are {MODALITY_HELP}"
            )
        first, second = path[1 - level], path[2] if path[2:] else ""
        person, camera = (second, first) if cameras_first else (first, second)
        # A person may be called Val or Test, but not Train or Gallery.
        if (
            part_of(person) in ("train", *ROLES)
            or CAMERA_NAME.fullmatch(person)
            or person in MISSING
        ):
            raise ValueError(
                f"{folder}: {person!r} would be read as a person. Each person needs a folder, or "
                "list the pictures in a CSV file; and folders side by side must all be people, "
                f"all cameras such as cam1, or all of {', '.join(PART_WORDS)}"
            )
        yield part, person, modality, camera


def _without_split_levels(paths: list[Names]) -> tuple[list[Part | None], list[Names]]:
    """Each path's part, and its other levels. A level states a split if all its names do."""
    siblings: dict[Names, set[str]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            siblings[path[:depth]].add(name)
    is_split = {parent: all(map(part_of, names)) for parent, names in siblings.items()}
    parts, others = [], []
    for path in paths:
        levels = [depth for depth in range(len(path)) if is_split[path[:depth]]]
        if len(path) - len(levels) < 2:  # The only person there may be called Val.
            levels = [depth for depth in levels if len(siblings[path[:depth]]) > 1]
        parts.append(stated_part(path[depth] for depth in levels))
        others.append(tuple(name for depth, name in enumerate(path) if depth not in levels))
    return parts, others


def read_table(path: Path) -> dict[int, dict[str, str]]:
    """Each row's cells by column, under its line number; an optional cell may be empty."""
    lines = io.StringIO(read_text(path)).readlines()
    delimiter, start, header = _find_header(path, lines)
    columns = _columns(header)
    for column, places in columns.items():
        if places[1:]:
            names = " and ".join(repr(header[place]) for place in places)
            raise ValueError(f"{path}, line {start}: {names} both name the {column} column")
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    body: list[tuple[int, list[str]]] = [(start, [])]
    try:
        body.extend((start + rows.line_num, _stripped(cells)) for cells in rows)
    except csv.Error as error:
        raise ValueError(f"{path}, after line {body[-1][0]}: malformed quotes") from error
    table, width = {}, max(place for place, cell in enumerate(header, 1) if cell)
    for line, cells in body:
        if not any(cells) or cells == header:  # Joined tables repeat their header.
            continue
        if len(cells) > len(header) and any(cells[width:]):
            raise ValueError(
                f"{path}, line {line}: expected {len(header)} cells, got {len(cells)}; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        cells += [""] * len(header)
        row = dict.fromkeys(HEADINGS, "") | {name: cells[at] for name, (at,) in columns.items()}
        if empty := [column for column in REQUIRED if not row[column]]:
            raise ValueError(f"{path}, line {line}: the {empty[0]} cell is empty")
        if row["identity"] in MISSING:  # All such rows would become one person.
            raise ValueError(f"{path}, line {line}: expected an identity, got {row['identity']}")
        table[line] = row | {name: "" for name in ("camera", "tracklet") if row[name] in MISSING}
    return table


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().strip(INVISIBLE) for cell in cells]


def _columns(header: list[str]) -> dict[str, list[int]]:
    """Where each known column is. Its own name outranks its synonyms."""
    words = list(map(_letters, header))
    columns = {}
    for column, synonyms in HEADINGS.items():
        accepted = (column,) if column in words else synonyms
        if places := [place for place, word in enumerate(words) if word in accepted]:
            columns[column] = places
    return columns


def _find_header(path: Path, lines: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, line number and cells of the first row that names the required columns."""
    closest: list[str] = []
    for line, content in enumerate(lines[:HEADER_SEARCH_ROWS], 1):
        for delimiter in ",;\t|":
            rows = csv.reader([content[:10_000]], delimiter=delimiter, skipinitialspace=True)
            cells = _stripped(next(rows))
            found = [column for column in REQUIRED if column in _columns(cells)]
            if len(found) == len(REQUIRED):
                return delimiter, line, cells
            closest = max(closest, found, key=len)
    lacking = ", ".join(column for column in REQUIRED if column not in closest)
    raise ValueError(
        f"{path}: expected a header row with the columns path, identity and modality in the "
        f"first {HEADER_SEARCH_ROWS} lines; found no column for {lacking}"
    )
