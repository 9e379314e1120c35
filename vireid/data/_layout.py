"""Telling from a tree's folder names which level is the split, modality, person and camera."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vireid.data._tree import some
from vireid.data.records import Modality

MODALITY_WORDS: dict[Modality, tuple[str, ...]] = {
    "visible": ("visible", "vis", "rgb", "color", "colour"),
    "infrared": ("infrared", "ir", "nir", "nearinfrared", "thermal", "tir", "swir", "mwir", "lwir"),
}
PART_WORDS = {
    "train": ("train", "training", "trainval", "boundingboxtrain"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "boundingboxtest"),
    "query": ("query", "queries", "probe", "probes"),
    "gallery": ("gallery",),
}
MODALITY_HELP = "; ".join(f"{kind}: {', '.join(words)}" for kind, words in MODALITY_WORDS.items())
CAMERA_NAME = re.compile(r"cam(era)?[\W_]*\d+", re.IGNORECASE)
GROUP_NAME = re.compile(r"(session|day|night|date|site|scene|fold|batch|group|part)[\W_\d].*", re.I)

Names = tuple[str, ...]


class Place(NamedTuple):
    """What a folder's path says about the pictures in it."""

    part: str | None
    modality: Modality
    identity: str
    camera: str | None


def letters(word: str) -> str:
    return re.sub(r"[\W_]", "", word.casefold())


@cache
def modality_of(word: str) -> Modality | None:
    return next((kind for kind, words in MODALITY_WORDS.items() if letters(word) in words), None)


@cache
def part_of(word: str) -> str | None:
    plain = re.sub("(set|split|data)$", "", letters(word))
    return next((part for part, words in PART_WORDS.items() if plain in words), None)


def read_layout(root: Path, folders: Sequence[Path]) -> list[Place]:
    """The place of each folder of pictures under ``root``."""
    parts, paths = _without_split_levels(root, [f.relative_to(root).parts for f in folders])
    # A person may be called "Ir", so the level with more modality words decides.
    level = max((0, 1), key=lambda at: sum(bool(p[1:] and modality_of(p[at])) for p in paths))
    cameras_first = all(path[2:] and CAMERA_NAME.fullmatch(path[1 - level]) for path in paths)
    places = []
    for folder, part, path in zip(folders, parts, paths, strict=True):
        modality = modality_of(path[level]) if path[1:] else None
        if modality is None:
            raise ValueError(
                f"{folder} holds images but does not fit <modality>/<identity>/ or "
                f"<identity>/<modality>/ under {root}. Modality words are {MODALITY_HELP}"
            )
        person, third = path[1 - level], path[2] if path[2:] else None
        names = (path[2], person) if cameras_first else (person, third)
        places.append(Place(part, modality, *names))
    _refuse_groups_read_as_people(root, places)
    return places


def _without_split_levels(root: Path, paths: list[Names]) -> tuple[list[str | None], list[Names]]:
    """Each path's part, and its other levels. A level states a split if all its names do."""
    siblings: dict[Names, set[str]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            siblings[path[:depth]].add(name)
    is_split = {parent: all(map(part_of, names)) for parent, names in siblings.items()}
    parts, others = [], []
    for path in paths:
        levels = [depth for depth in range(len(path)) if is_split[path[:depth]]]
        levels = levels if len(path) - len(levels) >= 2 else []
        parts.append(part_of(path[levels[-1]]) if levels else None)
        others.append(tuple(name for depth, name in enumerate(path) if depth not in levels))
        # A person may be called Val or Test, but not Train or Gallery.
        if path[2:] and (
            named := [n for n in others[-1][:2] if part_of(n) in ("train", "query", "gallery")]
        ):
            raise ValueError(
                f"{root.joinpath(*path)}: {named[0]!r} states a split, so the folders beside it "
                f"must too. Their names are {', '.join(PART_WORDS)}"
            )
    return parts, others


def _refuse_groups_read_as_people(root: Path, places: list[Place]) -> None:
    """``day1/visible/Ana`` fits the layout too: a few "people", with everyone as their cameras."""
    cameras: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for place in places:
        named = cameras[place.identity][place.modality]
        if place.camera and not CAMERA_NAME.fullmatch(place.camera):
            named.add(place.camera)
    in_both = [each["visible"] & each["infrared"] for each in cameras.values()]
    outnumber = sum(map(len, in_both)) > len(in_both) * max(2, len(in_both))
    if outnumber or (any(in_both) and all(map(GROUP_NAME.fullmatch, cameras))):
        raise ValueError(
            f"{root}: the folders {some(list(cameras))} would be read as people, and "
            f"{some(sorted(set().union(*in_both)))} as their cameras. If the former are "
            "groups of people, give one of them as the root, or name them train and test; "
            "otherwise list the pictures in a CSV file"
        )
