"""Readers for your own pictures, from a folder tree or a CSV file, and how they are split."""

import filecmp
import hashlib
import math
import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from vireid._utils import StrPath, check_count, some
from vireid.data.datasets import layout
from vireid.data.datasets.records import Dataset, Record, paired_people
from vireid.data.datasets.tree import MissingFilesError, Tree, existing_folder, walk_images

DEFAULT_TEST_FRACTION = 0.25
GOLDEN_STEP = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio

Stated = list[tuple[Record, layout.Part | None]]  # Each record, and where the user put it.


def read_folder(
    root: StrPath,
    shapes: StrPath | None = None,
    *,
    test_fraction: float | None = None,
    seed: int = 0,
) -> Dataset:
    """Read ``<modality>/<identity>/`` or ``<identity>/<modality>/`` folders, and split by identity.

    :ref:`The manual <own-folders>` gives the cameras' level, the modality words and the split.

    Args:
        root: The top of the tree.
        test_fraction: About what share of the people to test on; by default 0.25. 0 trains on all
            and 1 tests on all. With a stated split, only 1 is accepted.
        seed: Picks another split.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for person in "12345678":
        ...     for modality in ("rgb", "thermal"):
        ...         Path("people", modality, person).mkdir(parents=True)
        ...         Image.new("RGB", (32, 64)).save(f"people/{modality}/{person}/1.jpg")
        >>> dataset = read_folder("people")
        >>> len(dataset.train), len(dataset.test)
        (12, 4)
    """
    tree = Tree(root, shapes)
    skip = [path.resolve() for path in (tree.root / "shapes", tree.shapes) if path is not None]
    found = dict(walk_images(tree.root, skip, tree.ignored))
    tree.ignored += [tree.root / name for name in found.pop(tree.root, ())]
    stated: Stated = []
    places = layout.read_layout(tree.root, list(found))
    for folder, (part, person, modality, camera) in zip(found, places, strict=True):
        labels = _label(person), modality, _label(camera) or None
        stated += [(tree.record(folder, [name], *labels), part) for name in found[folder]]
    return _split(tree, tree.root, stated, test_fraction, seed)


def read_csv(
    file: StrPath,
    shapes: StrPath | None = None,
    *,
    test_fraction: float | None = None,
    seed: int = 0,
) -> Dataset:
    r"""Read a table of images, and split it by identity as :func:`read_folder` does.

    Args:
        file: A table with the columns that :ref:`the manual <own-csv>` gives.
        shapes: Where the ``shape`` column's paths start, or a folder that mirrors the images' tree.
        test_fraction, seed: As for :func:`read_folder`.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for name in ("day.jpg", "night.jpg"):
        ...     Image.new("RGB", (32, 64)).save(name)
        >>> table = "Path;Identity;Modality\nday.jpg;007;RGB\nnight.jpg;007;IR\n"
        >>> _ = Path("people.csv").write_text(table)
        >>> [(r.identity, r.modality) for r in read_csv("people.csv", test_fraction=1).test]
        [('007', 'infrared'), ('007', 'visible')]
    """
    table = Path(file).expanduser().absolute()
    rows = layout.read_table(table)
    if not rows:
        raise ValueError(f"{table} has a header but lists no images")
    home = table.parent.resolve()
    shape_folder = None if shapes is None else existing_folder("shapes", shapes).resolve()
    images = [_locate(home, row["path"]) for row in rows.values()]
    lists_shapes = any(row["shape"] for row in rows.values())
    tree = Tree(home, None)
    if shape_folder and not lists_shapes:  # It mirrors the table's folder, or else the images' own.
        top = Path(os.path.commonpath({image.parent for image in images}))
        is_home = top.is_relative_to(home) and (shape_folder / top.relative_to(home)).is_dir()
        tree = Tree(home if is_home else top, shape_folder)
    has_split = any(row["split"] for row in rows.values())
    tracklets: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    lines: dict[Path, int] = {}
    for (line, row), image in zip(rows.items(), images, strict=True):
        if lines.setdefault(image, line) != line:
            raise ValueError(f"{table}, line {line}: {image} is also on line {lines[image]}")
        modality, part = layout.modality_of(row["modality"]), layout.stated_part([row["split"]])
        if modality is None:
            cause = f"unknown modality {row['modality']!r}. The words are {layout.MODALITY_HELP}"
            raise ValueError(f"{table}, line {line}: {cause}")
        if has_split and not part:
            cause = f"expected a split of {', '.join(layout.PART_WORDS)}; got {row['split']!r}"
            raise ValueError(f"{table}, line {line}: {cause}")
        identity, camera = _label(row["identity"]), _label(row["camera"]) or None
        record = tree.record(image.parent, [image.name], identity, modality, camera)
        if row["shape"]:
            shape = _locate(shape_folder or home, row["shape"])
            record = replace(record, shape_paths=(tree.find(shape.parent, shape.name),))
        tracklets[part, row["tracklet"] or line, identity, modality, camera].append(record)
    stated: Stated = []
    for (part, *_), frames in tracklets.items():
        maps = [path for one in frames for path in one.shape_paths]
        paths, whole = tuple(one.paths[0] for one in frames), len(maps) == len(frames)
        stated.append((replace(frames[0], paths=paths, shape_paths=tuple(maps * whole)), part))
    dataset = _split(tree, table, stated, test_fraction, seed)
    if lists_shapes and (gaps := [lines[r.paths[0]] for r in dataset.train if not r.shape_paths]):
        message = f"{table}, line {some(sorted(gaps))}: a training image's shape cell is empty."
        raise MissingFilesError(message, dataset)
    return dataset


def _label(text: str) -> str:
    """One spelling for names that look alike but differ in spacing or in accent encoding."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _locate(folder: Path, cell: str) -> Path:
    """The file that a cell names, even if macOS has encoded its accents the other way."""
    spellings = [cell, unicodedata.normalize("NFC", cell), unicodedata.normalize("NFD", cell)]
    names = [spelling.replace("\\", "/") for spelling in dict.fromkeys(spellings)]
    paths = [Path(os.path.normpath(folder / name)) for name in names]
    return paths[0] if len(paths) == 1 else next(filter(Path.exists, paths), paths[0])


def _split(tree: Tree, root: Path, stated: Stated, fraction: float | None, seed: int) -> Dataset:
    check_count("seed", seed, minimum=0)
    if fraction is not None and not (isinstance(fraction, Real) and 0 <= fraction <= 1):
        raise ValueError(f"test_fraction must be a number from 0 to 1, got {fraction!r}")
    if any(record.camera for record, _ in stated):
        stated = [(r if r.camera else replace(r, camera=r.modality), part) for r, part in stated]
    stated.sort(key=lambda at: (at[0].identity, at[0].modality, at[0].camera, str(at[0].paths[0])))
    records = [record for record, _ in stated]
    paired = paired_people(records)
    if not paired and fraction != 1 and not any(part and part[1] for _, part in stated):
        visible = {record.identity for record in records if record.modality == "visible"}
        infrared = {record.identity for record in records} - visible
        raise ValueError(
            f"{root}: expected identities with images in both modalities, got 0 "
            f"({len(visible)} have visible images and {len(infrared)} infrared ones)"
        )
    sets = {part and part[0] for _, part in stated}
    # A fraction may divide a lone training set, or make a test set of everyone.
    divides = fraction is not None and sets == {"train"}
    tests_everyone = fraction == 1 and not sets.isdisjoint({"train", "val"})
    if sets != {None} and not divides and not tests_everyone:
        if fraction not in (None, 1):
            raise ValueError(f"{root} states its own split, so leave out test_fraction {fraction}")
        return tree.dataset("folder", root, _stated_parts(root, stated), {"split": "stated"})
    share = DEFAULT_TEST_FRACTION if fraction is None else float(fraction)
    places = {name: _place(name, seed) for name in paired}
    parts: dict[str, list[Record]] = {"train": [], "test": []}
    for record in records:
        parts["train" if places.get(record.identity, -1) >= share else "test"].append(record)
    advice = ""
    if len(places) > 1:
        enough = math.floor(100 * sorted(places.values())[1] + 1) / 100
        advice = f"; a test fraction of {enough} would give two, "
        advice += "and one of 0 trains on everyone with no score"
    settings = {"test_fraction": share, "split_seed": int(seed)}
    return tree.dataset("folder", root, parts, settings, advice, stated=fraction is not None)


def _place(name: object, seed: int) -> float:
    """A person's place in [0, 1). Those below ``test_fraction`` are tested.

    Numbered people advance by the golden ratio, which spreads any run of them evenly, so even a
    small set splits close to the fraction that was asked for.
    """
    numbered = re.fullmatch(r"(.*?)([0-9]{1,18})", str(name))
    prefix, number = (numbered[1], int(numbered[2])) if numbered else (str(name), 1)
    start = int.from_bytes(name_digest(prefix, seed)[:8])
    return ((start + (number - 1) * GOLDEN_STEP) % 2**64 >> 11) / 2**53


def name_digest(name: str, seed: int = 0) -> bytes:
    """Bytes that put names in an order which is arbitrary, and the same on every machine."""
    return hashlib.sha256(ascii((int(seed), name)).encode()).digest()


def _stated_parts(root: Path, stated: Stated) -> dict[str, list[Record]]:
    """The records of each part. With no test set, the validation set is tested."""
    scored = "test" if any(part and part[0] == "test" for _, part in stated) else "val"
    parts = defaultdict(list)
    for record, part in stated:
        if part is None:
            raise ValueError(f"{root} states a split, but not for {record.paths[0]}")
        parts[(part[1] or "test") if part[0] == scored else part[0]].append(record)
    if "query" in parts and "gallery" not in parts and "test" in parts:
        parts["gallery"] = parts.pop("test")
    tested = sorted(parts.keys() - {"train", "val"})
    if tested not in ([], ["test"], ["gallery", "query"]):
        raise ValueError(f"{root}: expected either test, or query and gallery; got {some(tested)}")
    queries = {(r.identity, r.paths[0].name): r.paths[0] for r in parts.get("query", ())}
    for record in parts.get("gallery", ()):
        query, image = queries.get((record.identity, record.paths[0].name)), record.paths[0]
        if query and filecmp.cmp(query, image, shallow=False):
            raise ValueError(f"the query {query} would find its own copy in the gallery, {image}")
    return dict(parts)
