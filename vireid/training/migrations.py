"""Checkpoints and exports of earlier format versions, brought up to date as they are opened."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vireid._utils.files import check_version
from vireid.data import Record, read_dataset
from vireid.data.datasets.own import DEFAULT_TEST_FRACTION, name_digest
from vireid.data.datasets.records import Label, paired_people
from vireid.training.people import Cohort, TrainingSet, training_part

FORMAT_VERSION = 3


def current_checkpoint(path: Path, state: dict[str, Any]) -> dict[str, Any]:
    check_version(path, state.get("version"), FORMAT_VERSION)
    if missing := {"settings", "epoch", "model", "optimizer", "scaler"} - set(state):
        raise ValueError(f"{path} is not a whole checkpoint: it lacks {sorted(missing)}")
    settings = json.loads(state["settings"])
    recipe = settings.setdefault("recipe", {})
    if state["version"] < 3:
        state |= {"precision": {"cpu": "float32"}, "rates": [3.5e-4, 7e-4]}  # The defaults then.
        # Version 2 started the marks of a fine-tuned model's source with "<", and others with "~".
        marks = settings.get("marks", [])
        inherited = [mark[1:] for mark in marks if mark.startswith("<")]
        settings["marks"] = [mark for mark in marks if mark.isalnum()]
        settings["sources"] = [[[], inherited]] if inherited else []
        is_version_1 = recipe.get("dataset") == "folder" and not marks
        if recipe.pop("began_as_version_1", is_version_1):
            recipe |= {"test_fraction": DEFAULT_TEST_FRACTION, "ignores_split_column": True}
            settings["marks"] = settings["marks"] or _marks_at(recipe.get("root"), settings)
        if "setup" in state:  # It also listed each loss's numbers, which a schedule may change.
            state["setup"] = [re.sub(r"\((?!form=\w+\)).*\)$", "", one) for one in state["setup"]]
    return state | {"settings": settings}


def current_header(path: Path, header: dict[str, Any]) -> dict[str, Any]:
    check_version(path, header.get("version"), FORMAT_VERSION)
    marks = [mark.removeprefix("<") for mark in header.get("marks", [])]
    added: Any = {"classes": None, "sample": None, "value_range": None, "builder_options": {}}
    return added | header | {"marks": marks, "trained_on": header["trained_on"] or {}}


def current_training_set(known: TrainingSet) -> TrainingSet:
    """Weights that version 1 exported from a folder record nothing, but its split was fixed."""
    if known.dataset != "folder" or known.marks:
        return known
    return replace(known, presumed=_trained_in_version_1)


def _trained_in_version_1(records: Sequence[Record]) -> set[Label]:
    source = records[0].source
    if source is None or (source.settings.get("split") == "stated" and source.root.is_dir()):
        return training_part(records)
    paired: Any = paired_people(record for part in source.parts.values() for record in part)
    return set(sorted(paired, key=name_digest)[max(1, round(len(paired) / 4)) :])


def _marks_at(root: str | None, settings: dict[str, Any]) -> Sequence[str]:
    """Version 1 stored no marks, but a run's pictures may still be where they were."""
    with suppress(OSError, ValueError):
        records = read_dataset("folder", root, test_fraction=1).test
        return Cohort.of([one for one in records if one.identity in settings["identities"]]).marks
    return []
