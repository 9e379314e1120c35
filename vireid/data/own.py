"""Readers for your own pictures: a folder tree or a CSV file."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from vireid._files import StrPath
from vireid.data._layout import (
    MODALITY_HELP,
    PART_WORDS,
    Part,
    modality_of,
    read_layout,
    stated_part,
)
from vireid.data._split import DEFAULT_TEST_FRACTION, check_split, place
from vireid.data._table import read_table
from vireid.data._tree import MissingFilesError, Tree, existing_folder, some, walk_images
from vireid.data.dataset import Dataset
from vireid.data.records import Record, paired_people

__all__ = ["read_csv", "read_folder"]

Stated = list[tuple[Record, Part | None]]  # Each record, and the part that the user put it in.


def read_folder(
    root: StrPath,
    shapes: StrPath | None = None,
    *,
    test_fraction: float | None = None,
    seed: int = 0,
) -> Dataset:
    """Read ``<modality>/<identity>/`` or ``<identity>/<modality>/`` folders, and split by identity.

    A further folder level, if there is one, names the camera. Identities and cameras are text.
    A level of ``train``, ``val`` and ``test`` folders, or ``query`` and ``gallery``, states the
    split. Otherwise each person's name decides their side, so nobody moves as others come and go.
    People seen in one modality only cannot teach a cross-modal match, so they join the test set.

    ``dataset.protocol(query="infrared")`` searches all visible test images with all infrared
    ones and excludes nothing; ``query="visible"`` is the other direction.

    Args:
        root: The top of the tree. Modality folders are named ``visible``, ``rgb``, ``infrared``,
            ``ir``, ``nir``, ``thermal`` or the like, in any letter case.
        shapes: A folder of shape maps that mirrors ``root``.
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
    check_split(test_fraction, seed)
    tree = Tree(root, shapes)
    skip = [path.resolve() for path in (tree.root / "shapes", tree.shapes) if path is not None]
    found = dict(walk_images(tree.root, skip, tree.ignored))
    tree.ignored += [tree.root / name for name in found.pop(tree.root, ())]
    stated: Stated = []
    for (folder, names), at in zip(found.items(), read_layout(tree.root, list(found)), strict=True):
        labels = _label(at.identity), at.modality, _label(at.below[0]) if at.below else None
        stated += [(tree.record(folder, [name], *labels), at.part) for name in names]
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
        file: UTF-8 text, separated by commas, semicolons or tabs, with the columns ``path``,
            ``identity`` and ``modality``, and optionally ``camera``, ``shape`` and ``split``.
            Relative paths start at the file's folder.
        shapes: The folder where the ``shape`` column's paths start or, without that column,
            a folder of shape maps that mirrors the images' tree.
        test_fraction: As for :func:`read_folder`.
        seed: Likewise.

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
    check_split(test_fraction, seed)
    table = Path(file).expanduser().absolute()
    rows = read_table(table)
    if not rows:
        raise ValueError(f"{table} has a header but lists no images")
    home = table.parent.resolve()
    shape_folder = None if shapes is None else existing_folder("shapes", shapes).resolve()
    images = [_locate(home, row["path"]) for _, row in rows]
    listed = any(row["shape"] for _, row in rows)
    if listed or shape_folder is None:
        tree = Tree(home, None)
    else:
        tree = Tree(_mirrored_folder(home, images, shape_folder), shape_folder)
    has_split = any(row["split"] for _, row in rows)
    stated: Stated = []
    first_lines: dict[Path, int] = {}
    unmapped: dict[Path, int] = {}
    for (line, row), image in zip(rows, images, strict=True):
        if first_lines.setdefault(image, line) != line:
            raise ValueError(f"{table}, line {line}: {image} is also on line {first_lines[image]}")
        modality = modality_of(row["modality"])
        if modality is None:
            raise ValueError(
                f"{table}, line {line}: unknown modality {row['modality']!r}. "
                f"Modality words are {MODALITY_HELP}"
            )
        if has_split and not stated_part([row["split"]]):
            raise ValueError(
                f"{table}, line {line}: expected a split of {', '.join(PART_WORDS)}; "
                f"got {row['split']!r}"
            )
        identity, camera = _label(row["identity"]), _label(row["camera"]) or None
        record = tree.record(image.parent, [image.name], identity, modality, camera)
        if row["shape"]:
            shape = _locate(shape_folder or home, row["shape"])
            record = replace(record, shape_paths=(tree.find(shape.parent, shape.name),))
        elif listed:
            unmapped[image] = line
        stated.append((record, stated_part([row["role"], row["split"]])))
    dataset = _split(tree, table, stated, test_fraction, seed)
    if lines := [unmapped[r.paths[0]] for r in dataset.train if r.paths[0] in unmapped]:
        message = f"{table}, line {some(sorted(lines))}: a training image's shape cell is empty."
        raise MissingFilesError(message, dataset)
    return dataset


def _label(text: str) -> str:
    """One spelling for names that look alike but differ in spacing or in accent encoding."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _locate(folder: Path, cell: str) -> Path:
    """The file that a cell names, even if macOS has encoded its accents the other way."""
    spellings = [cell, unicodedata.normalize("NFC", cell), unicodedata.normalize("NFD", cell)]
    paths = [
        Path(os.path.normpath(folder / spelling.replace("\\", "/")))
        for spelling in dict.fromkeys(spellings)
    ]
    return paths[0] if len(paths) == 1 else next(filter(Path.exists, paths), paths[0])


def _mirrored_folder(home: Path, images: list[Path], shapes: Path) -> Path:
    """The folder that ``shapes`` mirrors: the table's, or else the images' common one."""
    common = Path(os.path.commonpath({image.parent for image in images}))
    mirrors_home = common.is_relative_to(home) and (shapes / common.relative_to(home)).is_dir()
    return home if mirrors_home else common


def _split(tree: Tree, root: Path, stated: Stated, fraction: float | None, seed: int) -> Dataset:
    if any(record.camera for record, _ in stated):
        stated = [(r if r.camera else replace(r, camera=r.modality), part) for r, part in stated]
    stated.sort(key=lambda at: (at[0].identity, at[0].modality, at[0].camera, str(at[0].paths[0])))
    records, named = [record for record, _ in stated], {part and part[0] for _, part in stated}
    paired = paired_people(records)
    if not paired and not any(part and part[1] for _, part in stated):
        visible = {record.identity for record in records if record.modality == "visible"}
        infrared = {record.identity for record in records} - visible
        raise ValueError(
            f"{root}: expected identities with images in both modalities, got 0 "
            f"({len(visible)} have visible images and {len(infrared)} infrared ones)"
        )
    tests_everyone = fraction == 1 and not named.isdisjoint({"train", "val"})
    if named != {None} and not tests_everyone and (named != {"train"} or fraction is None):
        if fraction not in (None, 1):
            raise ValueError(f"{root} states its own split, so leave out test_fraction {fraction}")
        return tree.dataset("folder", _stated_parts(root, stated), {"split": "stated"}, root=root)
    share = DEFAULT_TEST_FRACTION if fraction is None else float(fraction)
    trained = {name for name in paired if place(name, seed) >= share}
    parts = {
        "train": [record for record in records if record.identity in trained],
        "test": [record for record in records if record.identity not in trained],
    }
    settings = {"test_fraction": share, "split_seed": int(seed)}
    return tree.dataset("folder", parts, settings, root=root, stated=fraction is not None)


def _stated_parts(root: Path, stated: Stated) -> dict[str, list[Record]]:
    sets = {part[0] for _, part in stated if part}
    if {"test", "eval"} <= sets:
        raise ValueError(f"{root} has an eval or holdout set beside its test set; name one val")
    scored = next((name for name in ("test", "eval") if name in sets), "val")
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
