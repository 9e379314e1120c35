"""Readers for the four public benchmarks, as their owners distribute them."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from vireid._utils import StrPath, check_choice, check_count, some
from vireid._utils.benchmarks import LLCM_CAMERAS, REGDB_SPLITS, SYSU_INFRARED_CAMERAS
from vireid._utils.files import read_lines, read_numbers, read_rows
from vireid.data.datasets.records import Dataset, Modality, Record
from vireid.data.datasets.tree import Tree, existing_folder, list_folder

Camera = tuple[Path, Modality, int]

LISTED_IMAGE = re.compile(r"(.+\.[A-Za-z]\w*)(?:[\s,;\"']+\d+)?")
LLCM_CAMERA = re.compile(r"_c(\d+)_")
VCM_FRAME = re.compile(r"(\d{4})M(\d)(D\d+)T[^F]*F(.+)")
VCM_MIN_FRAMES = 12


def read_sysu(root: StrPath, shapes: StrPath | None = None) -> Dataset:
    """Read the folder that holds SYSU-MM01's ``cam1`` … ``cam6``; see :doc:`/datasets`.

    Example:
        >>> read_sysu("SYSU-MM01")
        Traceback (most recent call last):
        FileNotFoundError: root must be a folder, but there is none at ...SYSU-MM01
    """
    tree = Tree(root, shapes)
    lists = tree.root / "exp"
    cameras: list[Camera] = [
        (tree.root / f"cam{n}", "infrared" if n in SYSU_INFRARED_CAMERAS else "visible", n)
        for n in range(1, 7)
    ]
    training_lists = (lists / "train_id.txt", lists / "val_id.txt")
    train = _from_folders(tree, cameras, training_lists, optional=True)
    test = _from_folders(tree, cameras, [lists / "test_id.txt"])
    return _dataset(tree, "sysu", train, test, permutations=str(lists / "rand_perm_cam.mat"))


def read_regdb(root: StrPath, shapes: StrPath | None = None, *, split: int = 1) -> Dataset:
    """Read RegDB's ``split``, from 1 to 10, which needs a model of its own; see :doc:`/datasets`.

    Identities are the folder numbers. The visible camera is 1 and the thermal one 2.

    Example:
        >>> read_regdb("RegDB", split=11)
        Traceback (most recent call last):
        ValueError: split must be one of 1, 2, 3, 4, 5, 6, 7, 8, 9, 10; got 11
    """
    check_count("split", split)
    check_choice("split", split, REGDB_SPLITS)
    tree = Tree(root, shapes)
    train, test = (
        _from_list(tree, f"{part}_visible_{split}.txt", "visible", camera=1)
        + _from_list(tree, f"{part}_thermal_{split}.txt", "infrared", camera=2)
        for part in ("train", "test")
    )
    return _dataset(tree, "regdb", train, test, split=int(split))


def read_llcm(root: StrPath, shapes: StrPath | None = None) -> Dataset:
    """Read the folder that holds LLCM's ``idx`` and its pictures; see :doc:`/datasets`.

    Example:
        >>> read_llcm("LLCM")
        Traceback (most recent call last):
        FileNotFoundError: root must be a folder, but there is none at ...LLCM
    """
    tree = Tree(root, shapes)
    kinds: dict[str, Modality] = {"vis": "visible", "nir": "infrared"}
    train: list[Record] = []
    lost: list[Record] = []
    cameras: list[Camera] = []
    for kind, modality in kinds.items():
        train += _from_list(tree, f"train_{kind}.txt", modality)
        parent = existing_folder(f"test_{kind}", tree.root / f"test_{kind}")
        numbers = {f"cam{number}": number for number in LLCM_CAMERAS["visible"]}
        names = list_folder(parent)[0]
        cameras += [(parent / name, modality, numbers[name]) for name in names if name in numbers]
        tree.ignored += [parent / name for name in names if name not in numbers]
        # The folders define the test set, but an optional list shows what they should hold.
        if (tree.root / "idx" / f"test_{kind}.txt").exists():
            listed = _from_list(tree, f"test_{kind}.txt", modality)
            absent = (record for record in listed if record.paths[0] in tree.absent)
            lost += [record for record in absent if parent in record.paths[0].parents]
    test = _from_folders(tree, cameras, [tree.root / "idx" / "test_id.txt"]) + lost
    return _dataset(tree, "llcm", train, test)


def read_vcm(root: StrPath, shapes: StrPath | None = None) -> Dataset:
    """Read HITSZ-VCM, a record for each tracklet of 12 frames or more; see :doc:`/datasets`.

    Example:
        >>> read_vcm("HITSZ-VCM")
        Traceback (most recent call last):
        FileNotFoundError: root must be a folder, but there is none at ...HITSZ-VCM
    """
    tree = Tree(root, shapes)
    places = (tree.root / "info", tree.root / "data", tree.root)
    lists = next((place for place in places if (place / "test_name.txt").exists()), places[0])
    train = _tracklets(tree, lists, "train") if any(lists.glob("*train*.txt")) else []
    test = _tracklets(tree, lists, "test")
    infrared = {row for row, record in enumerate(test, 1) if record.modality == "infrared"}
    if wrong := sorted(infrared ^ read_numbers(lists / "query_IDX.txt")):
        raise ValueError(
            f"{lists / 'query_IDX.txt'} must list the infrared rows of track_test_info.txt, "
            f"counting from 1; the two disagree on rows {some(wrong)}"
        )
    train, test = ([r for r in part if len(r.paths) >= VCM_MIN_FRAMES] for part in (train, test))
    if not test:
        raise ValueError(f"{lists}: the test set needs tracklets of {VCM_MIN_FRAMES} frames")
    return _dataset(tree, "vcm", train, test)


def _dataset(
    tree: Tree, name: str, train: list[Record], test: list[Record], **settings: object
) -> Dataset:
    """A copy with no training picture at all is for evaluation; one that lacks some is broken."""
    if all(record.paths[0] in tree.absent for record in train):
        train = []
    return tree.dataset(name, tree.root, {"train": train, "test": test}, settings)


def _from_folders(
    tree: Tree, cameras: Iterable[Camera], lists: Sequence[Path], optional: bool = False
) -> list[Record]:
    """The listed identities' images in ``camera/identity/``, by identity, camera and name."""
    if optional and not any(map(Path.exists, lists)):
        return []
    listed = {identity for file in lists for identity in read_numbers(file)}
    found: dict[int, list[Record]] = {identity: [] for identity in sorted(listed)}
    for parent, modality, camera in cameras:
        for name in list_folder(existing_folder(parent.name, parent))[0]:
            if name.isdecimal() and (identity := int(name)) in found:
                folder = parent / name
                subfolders, images, others = list_folder(folder)
                tree.ignored += [folder / other for other in subfolders + others]
                found[identity] += [
                    tree.record(folder, [image], identity, modality, camera) for image in images
                ]
    if optional and not any(found.values()):
        return []
    if absent := [f"{identity:04d}" for identity, records in found.items() if not records]:
        raise FileNotFoundError(
            f"no camera has a folder of images for identities {some(absent)}, "
            f"which are listed in {' or '.join(map(str, lists))}"
        )
    return [record for records in found.values() for record in records]


def _from_list(
    tree: Tree, file: str, modality: Modality, camera: int | None = None
) -> list[Record]:
    """The images of a list in ``idx/``; without ``camera``, it is read from each file's name.

    A line's label is specific to one split, so the identity is taken from the image's folder.
    """
    if file.startswith("train") and not any(tree.root.glob("idx/train_*.txt")):
        return []  # A copy for evaluation.
    locate, path, records = cache(tree.root.joinpath), tree.root / "idx" / file, []
    for number, line in read_lines(path):
        match = LISTED_IMAGE.fullmatch(line)
        *folders, name = re.split(r"[\\/]+", match[1].lstrip("\\/") if match else "")
        if not folders or not folders[-1].isdecimal() or ".." in folders:
            raise ValueError(
                f"{path}, line {number}: expected 'folder/identity number/image label', "
                f"got {line!r}"
            )
        named = None if camera else LLCM_CAMERA.search(name)
        seen_by = int(named[1]) if named else camera
        records.append(tree.record(locate(*folders), [name], int(folders[-1]), modality, seen_by))
    return records


def _tracklets(tree: Tree, lists: Path, part: str) -> list[Record]:
    """One record per row of a VCM track file; rows too short to be used get no frames."""
    name_file, track_file = lists / f"{part}_name.txt", lists / f"track_{part}_info.txt"
    lines = read_lines(name_file)
    # A download may leave an emptied Train/ behind, so the people's pictures decide.
    people = {line[:4] for _, line in lines}
    places = [tree.root / name for name in (part.title(), part, "data", "")]
    home = max(places, key=lambda at: sum(any((at / p).glob("*/D*/[!.]*")) for p in people))
    locate = cache(home.joinpath)
    records = []
    for number, row in read_rows(track_file):
        if len(row) != 5 or not 1 <= row[1] <= row[2] <= len(lines):
            raise ValueError(
                f"{track_file}, line {number}: expected modality, first line, last line, identity "
                f"and camera, with lines from 1 to {len(lines)} of {name_file.name}; got {row}"
            )
        code, first, last, _, camera = row
        modality: Modality = "infrared" if code == 1 else "visible"
        if last - first + 1 < VCM_MIN_FRAMES:
            records.append(Record((), 0, modality))
            continue
        frames = []
        for at, name in lines[first - 1 : last]:
            if not (match := VCM_FRAME.fullmatch(name)):
                raise ValueError(f"{name_file}, line {at}: {name!r} is not like 0001M1D3T2F15.jpg")
            frames.append(match.groups())
        person, kind, folder, _ = frames[0]
        if (kind == "1") != (code == 1) or len({frame[:3] for frame in frames}) > 1:
            raise ValueError(
                f"{track_file}, line {number}: names {first} to {last} of {name_file.name} must "
                f"be {modality} frames of one person and camera"
            )
        where = locate(person, "ir" if code == 1 else "rgb", folder)
        records.append(tree.record(where, [f[3] for f in frames], int(person), modality, camera))
    return records
