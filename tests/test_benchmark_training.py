import json
import subprocess

import pytest
import train
import training_accuracy

from vireid.data import synthetic_dataset


@pytest.fixture
def flags(tmp_path, monkeypatch, narrow_backbones):
    """The runs stay in this process, where the backbones are narrow."""

    def run(command, **_):
        train.main(command[2:])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(training_accuracy.subprocess, "run", run)
    monkeypatch.setattr(training_accuracy, "hardware", str)
    monkeypatch.setattr(training_accuracy, "EPOCHS", 2)
    synthetic_dataset(tmp_path, train_identities=14, test_identities=2, images_per_camera=1)
    paths = [f"{tmp_path}/images", f"--shapes={tmp_path}/shapes", f"--output={tmp_path}/out"]
    return [*paths, "--backbone", "resnet18", "32", "16", "--untrained", "--seeds=0"]


def rows(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line.split("|")[1].strip() for line in lines if line.startswith("| ")][2:]


def test_table_5_has_both_controls_and_is_not_trained_twice(flags, tmp_path, capsys):
    flags += ["--tables=parts", "--steps=2"]
    training_accuracy.main(flags)
    assert rows(capsys) == list(training_accuracy.PARTS)
    copies = tmp_path / "out/shuffled-maps"
    names = [path.relative_to(copies) for path in copies.rglob("*.png")]
    real, shuffled = (
        [(top / n).read_bytes() for n in names] for top in (tmp_path / "shapes", copies)
    )
    assert sorted(real) == sorted(shuffled) and real != shuffled
    training_accuracy.main(flags)
    assert "Training" not in capsys.readouterr().err
    with pytest.raises(ValueError, match="other settings"):
        training_accuracy.main([*flags, "--instances=3"])


def test_a_slower_recipe_gets_fewer_steps(flags, tmp_path):
    training_accuracy.main([*flags, "--tables=recipes", "--steps=2"])
    (file,) = tmp_path.rglob("seconds.json")
    assert json.loads(file.read_text()).keys() == train.RECIPES.keys()
    file.write_text(json.dumps(dict.fromkeys(train.RECIPES, 1) | {"scrl": 2}))
    plans = training_accuracy.tables(
        training_accuracy.parse([*flags, "--tables=recipes", "--steps=16"])
    )
    steps = [[row.epoch_steps for row in plan.values()] for _, plan in plans]
    assert steps == [[2, 1, 2, 2, 2, 2], [8, 4, 8, 8, 8, 8]]
