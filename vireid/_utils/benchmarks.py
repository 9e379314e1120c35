"""How each dataset is scored. Nothing here imports torch, so that ``--help`` answers at once."""

import re
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

MODALITIES = ("visible", "infrared")
RULES = ("standard", "sysu", "llcm")
SYSU_INFRARED_CAMERAS = (3, 6)
SYSU_GALLERY_CAMERAS = {"all": (1, 2, 4, 5), "indoor": (1, 2)}
LLCM_CAMERAS = {"visible": (1, 2, 3, 4, 5, 6, 7, 8, 9), "infrared": (1, 2, 4, 5, 6, 7, 8, 9)}
REGDB_SPLITS = range(1, 11)

#: Every protocol option: its values, and what it chooses.
OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "query": (MODALITIES, "the modality that searches"),
    "variant": (("original", "deen", "idkl"), "LLCM's protocol"),
    "mode": (tuple(SYSU_GALLERY_CAMERAS), "SYSU-MM01's gallery cameras"),
    "shots": ((1, 10), "SYSU-MM01's gallery images per identity and camera"),
    "convention": (("seeded", "official"), "how SYSU-MM01's galleries are drawn"),
}


class Benchmark(NamedTuple):
    """The facts that decide a dataset's scores.

    Attributes:
        title: Its owners' name for it, which selects it too.
        rule: What is excluded and counted; see :func:`vireid.metrics.evaluate`.
        query: The modality that searches by default.
        use_cameras: Whether the rule excludes anything.
        options: The keywords of its protocol.
        every_setting: The options of each setting that papers report.
        cameras: Pairs of query and gallery cameras by which its unnamed scores are recognised.
    """

    title: str
    rule: str = "standard"
    query: str = "infrared"
    use_cameras: bool = True
    options: tuple[str, ...] = ("query",)
    every_setting: tuple[dict[str, Any], ...] = ({"query": "infrared"}, {"query": "visible"})
    cameras: tuple[tuple[tuple[int, ...], ...], ...] = ()


BENCHMARKS = {
    "sysu": Benchmark(
        "SYSU-MM01",
        rule="sysu",
        options=("mode", "shots", "convention", "permutations"),
        every_setting=tuple(
            {"mode": mode, "shots": shots}
            for mode in OPTIONS["mode"][0]
            for shots in OPTIONS["shots"][0]
        ),
        cameras=tuple((SYSU_INFRARED_CAMERAS, own) for own in SYSU_GALLERY_CAMERAS.values()),
    ),
    "regdb": Benchmark("RegDB", query="visible", use_cameras=False),
    "llcm": Benchmark(
        "LLCM",
        rule="llcm",
        options=("query", "variant"),
        cameras=(tuple(LLCM_CAMERAS.values()), tuple(LLCM_CAMERAS.values())[::-1]),
    ),
    "vcm": Benchmark("HITSZ-VCM"),
    # The two modalities never share a sensor, so an equal camera name is no reason to exclude.
    "folder": Benchmark("folder", use_cameras=False),
}
PUBLIC_BENCHMARKS = tuple(name for name in BENCHMARKS if name != "folder")


def look_up(dataset: str | None) -> tuple[str | None, Benchmark]:
    """The name and facts of a dataset. Only a whole name or title selects, in any letter case."""
    for name, benchmark in BENCHMARKS.items():
        if (dataset or "").casefold() in (name, benchmark.title.casefold()):
            return name, benchmark
    return dataset, Benchmark(dataset or "no named dataset")


def refuse_benchmark_cameras(query: Iterable[Any], gallery: Iterable[Any], advice: str) -> None:
    """For a score that names no rule. Cameras may be spelt as 3, 3.0 or "cam3"."""
    found = [
        {int(digits[0]) if (digits := re.search(r"\d+", str(one))) else -1 for one in set(side)}
        for side in (query, gallery)
    ]
    for name, benchmark in BENCHMARKS.items():
        for pair, shift in product(benchmark.cameras, (0, 1)):  # Some count cameras from zero.
            if found == [{number - shift for number in side} for side in pair]:
                cause = f"these cameras are those of {benchmark.title}, which has a rule of its own"
                raise ValueError(f"{cause}; {advice.format(repr(name))}")
