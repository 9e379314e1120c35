"""Which shape map in a folder is which image's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _bases(image: str) -> list[str]:
    """What the image's map may be called, less its suffix; the most specific first."""
    cut = image[:-4]  # as SCHP does, so that a.jpeg gives "a."
    return [image, cut, stem(image)] if len(cut) > len(stem(image)) else [image, stem(image)]


def shared_stems(images: Iterable[str]) -> set[str]:
    """The names that could stand for more than one of a folder's ``images``."""
    claims = Counter(base for image in images for base in set(_bases(image)))
    return {base for base, count in claims.items() if count > 1}


class MapNames:
    """Pairs one folder's ``images`` with ``maps``, by ``suffixes`` in order of preference."""

    def __init__(self, images: Iterable[str], maps: Iterable[str], suffixes: Sequence[str]) -> None:
        self._maps = set(maps)
        ranked = sorted(
            (suffixes.index(suffix), name)
            for name in self._maps
            if (suffix := name[len(stem(name)) :]) in suffixes
        )
        self._by_base = {stem(name): name for _, name in reversed(ranked)}
        self._claimants: dict[str, set[str]] = defaultdict(set)
        for image in images:
            for name in self._candidates(image):
                self._claimants[name].add(image)

    def of(self, image: str) -> str | None:
        """The image's map. One that could as well be another image's goes to neither."""
        if name := self._uncontested(image):
            return name
        for name in self._candidates(image):
            if all(map(self._uncontested, self._claimants[name] - {image})):
                return name
        return None

    def rivals(self, image: str) -> list[str]:
        """The images that could claim a map which ``image`` could, with ``image`` itself."""
        return sorted({i for n in self._candidates(image) for i in (image, *self._claimants[n])})

    def _candidates(self, image: str) -> list[str]:
        names = [self._by_base[base] for base in _bases(image) if base in self._by_base]
        return [*names, image] if image in self._maps else names

    def _uncontested(self, image: str) -> str | None:
        return next((n for n in self._candidates(image) if self._claimants[n] <= {image}), None)
