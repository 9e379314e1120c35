"""Telling from a tree's folder names which level is the split, modality, person and camera."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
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
    "test": ("test", "testing", "boundingboxtest"),
    "eval": ("eval", "evaluation", "holdout"),  # Some mean val by it, and some test.
    "query": ("query", "queries", "probe", "probes"),
    "gallery": ("gallery",),
}
ROLES = ("query", "gallery")
MODALITY_HELP = "; ".join(f"{kind}: {', '.join(words)}" for kind, words in MODALITY_WORDS.items())
CAMERA_NAME = re.compile(r"cam(era)?[\W_]*\d+", re.IGNORECASE)
GROUP_NAME = re.compile(
    r"(session|day|night|date|site|scene|fold|batch|group|part)[\W_\d].*|20\d\d(\D?\d\d){2}", re.I
)
TRACK_NAME = re.compile(r"(track(let)?|seq(uence)?|clip|video)[\W_]*\d+", re.IGNORECASE)

Names = tuple[str, ...]
Part = tuple[str, str | None]  # The set of people, and the picture's role in it.


class Place(NamedTuple):
    """What a folder's path says about the pictures in it."""

    part: Part | None
    modality: Modality
    identity: str
    below: Names  # The first is the camera.


def letters(word: str) -> str:
    return re.sub(r"[\W_]", "", word.casefold())


@cache
def modality_of(word: str) -> Modality | None:
    return next((kind for kind, words in MODALITY_WORDS.items() if letters(word) in words), None)


@cache
def part_of(word: str) -> str | None:
    plain = re.sub("(set|split|data)$", "", letters(word))
    return next((part for part, words in PART_WORDS.items() if plain in words), None)


@cache
def words_in(name: str) -> Names:
    """``test_query`` and ``train_rgb`` say what two levels of folders would."""
    words = tuple(re.split(r"[\W_]+", name))
    parts = [part for word in words if (part := part_of(word))]
    kinds = len({part in ROLES for part in parts}) + any(map(modality_of, words))
    return words if kinds == len(words) else (name,)


def stated_part(names: Iterable[str]) -> Part | None:
    """What these names say together, as ``val/query`` does. Of two sets, the later is meant."""
    parts = [part for name in names for word in words_in(name) if (part := part_of(word))]
    sets = ["test", *(part for part in parts if part not in ROLES)]
    return (sets[-1], next((part for part in parts if part in ROLES), None)) if parts else None


def read_layout(root: Path, folders: Sequence[Path]) -> list[Place]:
    """The place of each folder of pictures under ``root``."""
    paths = [sum(map(words_in, folder.relative_to(root).parts), ()) for folder in folders]
    parts, paths = _without_split_levels(root, paths)
    # A person may be called "Ir", so the level with more modality words decides.
    level = max((0, 1), key=lambda at: sum(bool(p[1:] and modality_of(p[at])) for p in paths))
    cameras_first = all(path[2:] and CAMERA_NAME.fullmatch(path[1 - level]) for path in paths)
    places = []
    for folder, part, path in zip(folders, parts, paths, strict=True):
        modality = modality_of(path[level]) if path[1:] else None
        if modality is None:
            raise ValueError(
                f"{folder} holds images but does not fit <modality>/<identity>/ or "
                f"<identity>/<modality>/ under {root}; a CSV file can list any layout. "
                f"Modality words are {MODALITY_HELP}"
            )
        names = [path[1 - level], *path[2:]]
        person = names.pop(cameras_first)
        # A person may be called Val or Test, but not Train or Gallery.
        if part_of(person) in ("train", *ROLES) or CAMERA_NAME.fullmatch(person):
            raise ValueError(
                f"{folder}: {person!r} would be read as a person. Each person needs a folder, or "
                "list the pictures in a CSV file; and folders side by side must all be people, "
                f"all cameras such as cam1, or all of {', '.join(PART_WORDS)}"
            )
        places.append(Place(part, modality, person, tuple(names)))
    _refuse_groups_read_as_people(root, places)
    return places


def _without_split_levels(root: Path, paths: list[Names]) -> tuple[list[Part | None], list[Names]]:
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


def _may_be_a_person(name: str) -> bool:
    return not any(kind.fullmatch(name) for kind in (CAMERA_NAME, GROUP_NAME, TRACK_NAME))


def _refuse_groups_read_as_people(root: Path, places: list[Place]) -> None:
    """``day1/visible/Ana`` fits the layout too: a few "people", with everyone as their cameras."""
    cameras: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for place in places:
        cameras[place.identity][place.modality].update(filter(_may_be_a_person, place.below))
    in_both = [each["visible"] & each["infrared"] for each in cameras.values()]
    outnumber = sum(map(len, in_both)) > len(in_both) * max(2, len(in_both))
    if outnumber or (any(in_both) and all(map(GROUP_NAME.fullmatch, cameras))):
        raise ValueError(
            f"{root}: the folders {some(list(cameras))} would be read as people, and "
            f"{some(sorted(set().union(*in_both)))} as their cameras. If the former are "
            "groups of people, give one of them as the root, or name them train and test; "
            "otherwise list the pictures in a CSV file"
        )
