"""Readers for your own pictures: a folder tree or a CSV file."""

import hashlib
import os
import re
import unicodedata
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from pathlib import Path

from vireid._checks import check_count
from vireid._files import StrPath
from vireid.data._table import read_table
from vireid.data._tree import MissingFilesError, Tree, existing_folder, some, walk_images
from vireid.data.records import Dataset, Modality, Record
from vireid.protocols import cross_modal_protocol

__all__ = ["read_csv", "read_folder"]

MODALITY_WORDS: dict[Modality, tuple[str, ...]] = {
    "visible": ("visible", "vis", "rgb", "color", "colour"),
    "infrared": ("infrared", "ir", "nir", "nearinfrared", "thermal", "tir", "swir", "mwir", "lwir"),
}
MODALITY_HELP = "; ".join(f"{kind}: {', '.join(words)}" for kind, words in MODALITY_WORDS.items())


def read_folder(
    root: StrPath, shapes: StrPath | None = None, *, test_fraction: float = 0.25, seed: int = 0
) -> Dataset:
    """Read ``<modality>/<identity>/`` or ``<identity>/<modality>/`` folders, and split by identity.

    A further folder level, if there is one, names the camera. Identities and cameras are text.
    People seen in one modality only cannot teach a cross-modal match, so they join the test set.

    ``dataset.protocol(query="infrared")`` searches all visible test images with all infrared
    ones and excludes nothing; ``query="visible"`` is the other direction.

    Args:
        root: The top of the tree. Modality folders are named ``visible``, ``rgb``, ``infrared``,
            ``ir``, ``nir``, ``thermal`` or the like, in any letter case.
        shapes: A folder of shape maps that mirrors ``root``.
        test_fraction: The share of identities kept for testing. 0 trains on all; 1 tests on all.
        seed: Picks the split, which depends on nothing else but the identities' names.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for person in ("007", "Ana", "Bo", "Zoë"):
        ...     for modality in ("rgb", "thermal"):
        ...         Path("people", modality, person).mkdir(parents=True)
        ...         Image.new("RGB", (32, 64)).save(f"people/{modality}/{person}/1.jpg")
        >>> dataset = read_folder("people")
        >>> len(dataset.train), len(dataset.test)
        (6, 2)
    """
    _check_split(test_fraction, seed)
    tree = Tree(root, shapes)
    skip = [path.resolve() for path in (tree.root / "shapes", tree.shapes) if path is not None]
    found = [
        (folder, folder.relative_to(tree.root).parts, names)
        for folder, names in walk_images(tree.root, skip)
        if folder != tree.root
    ]
    # A person may be called "Ir", so the level with more modality words decides.
    level = max((0, 1), key=lambda at: sum(bool(_modality_at(parts, at)) for _, parts, _ in found))
    records = []
    for folder, parts, names in found:
        modality = _modality_at(parts, level)
        if modality is None:
            raise ValueError(
                f"{folder} holds images but does not fit <modality>/<identity>/ or "
                f"<identity>/<modality>/ under {tree.root}. Modality words are {MODALITY_HELP}"
            )
        identity, camera = _label(parts[1 - level]), _label(parts[2]) if parts[2:] else None
        records += [tree.record(folder, [name], identity, modality, camera) for name in names]
    _refuse_shared_maps(records)
    return _split(tree, tree.root, records, test_fraction, seed)


def read_csv(
    file: StrPath, shapes: StrPath | None = None, *, test_fraction: float = 0.25, seed: int = 0
) -> Dataset:
    r"""Read a table of images, and split it by identity as :func:`read_folder` does.

    Args:
        file: UTF-8 text, separated by commas, semicolons or tabs, with the columns ``path``,
            ``identity`` and ``modality``, and optionally ``camera`` and ``shape``. Relative paths
            start at the file's folder.
        shapes: The folder where the ``shape`` column's paths start or, without that column,
            a folder of shape maps that mirrors the images' tree.
        test_fraction: The share of identities kept for testing. 0 trains on all; 1 tests on all.
        seed: Picks the split.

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
    _check_split(test_fraction, seed)
    table = Path(file).expanduser().absolute()
    rows = list(read_table(table))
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
    records = []
    first_lines: dict[Path, int] = {}
    unmapped: dict[Path, int] = {}
    for (line, row), image in zip(rows, images, strict=True):
        if first_lines.setdefault(image, line) != line:
            raise ValueError(f"{table}, line {line}: {image} is also on line {first_lines[image]}")
        modality = _modality(row["modality"])
        if modality is None:
            raise ValueError(
                f"{table}, line {line}: unknown modality {row['modality']!r}. "
                f"Modality words are {MODALITY_HELP}"
            )
        identity, camera = _label(row["identity"]), _label(row["camera"]) or None
        record = tree.record(image.parent, [image.name], identity, modality, camera)
        if row["shape"]:
            shape = _locate(shape_folder or home, row["shape"])
            record = replace(record, shape_paths=(tree.find(shape.parent, shape.name),))
        elif listed:
            unmapped[image] = line
        records.append(record)
    if not listed:
        _refuse_shared_maps(records)
    dataset = _split(tree, table, records, test_fraction, seed)
    if lines := [unmapped[r.paths[0]] for r in dataset.train if r.paths[0] in unmapped]:
        message = f"{table}, line {some(sorted(lines))}: a training image's shape cell is empty."
        raise MissingFilesError(message, dataset)
    return dataset


@cache
def _modality(word: str) -> Modality | None:
    letters = re.sub(r"[\W_]", "", word.casefold())
    return next((kind for kind, words in MODALITY_WORDS.items() if letters in words), None)


def _modality_at(parts: tuple[str, ...], level: int) -> Modality | None:
    return _modality(parts[level]) if len(parts) > 1 else None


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


def _refuse_shared_maps(records: list[Record]) -> None:
    owners: dict[Path, Path] = {}
    for record in records:
        for image, shape in zip(record.paths, record.shape_paths, strict=False):
            if owners.setdefault(shape, image) != image and shape.exists():
                raise ValueError(
                    f"{shape} could be the shape map of {owners[shape]} or of {image}; "
                    f"name each map after its whole file, as in {image.name}.png"
                )


def _check_split(test_fraction: float, seed: int) -> None:
    check_count("seed", seed, minimum=0)
    if not isinstance(test_fraction, Real) or not 0 <= test_fraction <= 1:
        raise ValueError(f"test_fraction must be a number from 0 to 1, got {test_fraction!r}")


def _split(tree: Tree, source: Path, records: list[Record], fraction: float, seed: int) -> Dataset:
    if any(record.camera for record in records):
        records = [r if r.camera else replace(r, camera=r.modality) for r in records]
    records.sort(key=lambda r: (r.identity, r.modality, r.camera, str(r.paths[0])))
    visible, infrared = ({r.identity for r in records if r.modality == m} for m in MODALITY_WORDS)
    paired = sorted(
        visible & infrared,
        key=lambda name: hashlib.sha256(ascii((int(seed), name)).encode()).digest(),
    )
    tested, needed = round(fraction * len(paired)), 1
    if 0 < fraction < 1:
        tested, needed = min(max(tested, 1), len(paired) - 1), 2
    if len(paired) < needed:
        raise ValueError(
            f"{source}: expected at least {needed} identities with images in both modalities, got "
            f"{len(paired)} ({len(visible)} have visible images and {len(infrared)} infrared ones)"
        )
    trained = set(paired[tested:])
    train = [record for record in records if record.identity in trained]
    test = [record for record in records if record.identity not in trained]
    # Query and gallery never share a sensor, so equal camera names are no reason to exclude.
    protocol = partial(
        cross_modal_protocol,
        [record.modality for record in test],
        use_cameras=False,
        dataset="folder",
        test_fraction=float(fraction),
        split_seed=int(seed),
    )
    return tree.dataset("folder", train, test, protocol)
