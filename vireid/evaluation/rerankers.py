"""Calling any re-ranker for a protocol's trials, and recording how it was called."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from vireid._utils import check_choice, check_shape
from vireid._utils.arrays import as_matrix
from vireid.rerank import RERANKERS, HHCRSettings, hhcr, hhcr_trials

CAMERA_ARGUMENTS = ("query_cameras", "gallery_cameras")


class Reranker:
    """A named re-ranker or a user's callable.

    Attributes:
        settings: Its name, its options, whether it gets cameras, and what it chose in each trial.
            It gets them if it needs them, or if they are offered and it can use them.
    """

    def __init__(self, rerank: str | Callable[..., Any], cameras: bool) -> None:
        if isinstance(rerank, str):
            check_choice("rerank", rerank, RERANKERS)
            rerank = RERANKERS[rerank]
        if not callable(rerank):
            raise TypeError(f"rerank must be a re-ranker's name or a callable, got {rerank!r}")
        function: Any = rerank.func if type(rerank) is partial else rerank
        bound = rerank.keywords if type(rerank) is partial else {}
        name = getattr(function, "__name__", type(function).__name__)
        if any(bound.get(argument) is not None for argument in CAMERA_ARGUMENTS):
            raise ValueError("each trial has its own cameras; set rerank_cameras, do not bind them")
        parameters: Any = {}
        with suppress(ValueError):  # Compiled functions have no signature.
            parameters = inspect.signature(rerank).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        camera = parameters.get("query_cameras")
        able = camera is not None or takes_any
        defaults = {k: one.default for k, one in parameters.items() if one.default is not one.empty}
        options = {k: v for k, v in {**defaults, **bound}.items() if k not in CAMERA_ARGUMENTS}
        if function is hhcr:
            options = HHCRSettings(**options).relevant()
            if options["published"]:
                name, able = "hhcr_published", False
        needs = camera is not None and camera.default is camera.empty
        self.uses_cameras = needs or (able and bool(cameras))
        self._rerank = rerank
        self._trials: Any = partial(hhcr_trials, **bound) if function is hhcr else None
        self.settings: dict[str, Any] = {
            "name": name,
            "cameras": self.uses_cameras,
            "options": options,
            "chosen": [] if self._trials else None,
        }

    def distances(
        self, query: Tensor, galleries: Sequence[Tensor], cameras: Sequence[Any]
    ) -> Iterator[Any]:
        """One (Q, G) matrix per gallery. ``cameras`` holds the query's, then each gallery's."""

        def given(*seen_by: Any) -> dict[str, Any]:
            return dict(zip(CAMERA_ARGUMENTS, seen_by, strict=True)) if self.uses_cameras else {}

        if self._trials:
            for trial in self._trials(query, galleries, **given(cameras[0], cameras[1:])):
                self.settings["chosen"].append(trial.settings.relevant())
                yield trial.distances
            return
        for gallery, seen_by in zip(galleries, cameras[1:], strict=True):
            # A callable that works in place must not spoil what the next one is given.
            result = self._rerank(query.clone(), gallery.clone(), **given(cameras[0], seen_by))
            name, shape = f"the result of {self.settings['name']}", (len(query), len(gallery))
            check_shape(name, distances := as_matrix(name, result), shape)
            yield distances


def rerankers(rerank: Any, cameras: bool) -> list[Reranker]:
    """None, one or a list of names and callables. A name that is repeated counts once."""
    given = [] if rerank is None else rerank if isinstance(rerank, list | tuple) else [rerank]
    chosen = [Reranker(one, cameras) for i, one in enumerate(given) if one not in given[:i]]
    if cameras and not chosen:
        raise ValueError("cameras were asked for in re-ranking, but no re-ranker was")
    if cameras and not any(one.uses_cameras for one in chosen):
        names = " and ".join(one.settings["name"] for one in chosen)
        hint = " (giving hhcr any k selects it)" * ("hhcr_published" in names)
        raise ValueError(f"cameras were asked for, but {names}{hint} cannot use cameras")
    return chosen
