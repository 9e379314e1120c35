import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import train

from tests.data import trees
from tests.examples.test_train import flags_for
from tests.models.small import narrow_resnet
from vireid.data import Dataset, read_dataset
from vireid.embedding import load_embedder
from vireid.evaluation import summarize
from vireid.export import export_safetensors
from vireid.models import CRI
from vireid.scoring import score_model
from vireid.training import Run, Trainer, start_run

pytestmark = pytest.mark.usefixtures("narrow_backbones")


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [*flags_for(tmp_path), "--model=cri"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="exact only on the CPU")
def test_a_moving_average_resumes_exactly(flags):
    train.main([*flags, "--ema=0.9", "--output=a", "--epochs=2"])
    train.main([*flags, "--ema=0.9", "--output=b", "--epochs=1"])
    train.main(["--output=b", "--resume", "--epochs=2"])
    a, b = (torch.load(f"{name}/checkpoint.pt") for name in "ab")
    for part in ("model", "average"):
        torch.testing.assert_close(a[part], b[part], atol=0, rtol=0)


def test_only_runs_of_one_recipe_are_averaged(flags):
    changes = ["--seed=0", "--seed=1", "--rate=1e-3"]
    reports = [train.main([*flags, one, f"--output=run{n}"]) for n, one in enumerate(changes)]
    assert summarize(reports[:2]).runs == 2
    with pytest.raises(ValueError, match="one method, got rate"):
        summarize(reports)


@pytest.mark.skipif(sys.platform == "win32", reason="no flock")
def test_a_mount_without_locks_runs_and_resumes(flags, monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    train.main([*flags, "--output=run", "--epochs=1"])
    train.main(["--output=run", "--resume", "--epochs=2"])
    assert Run.open("run").epoch == 2 and not Path("run/.lock").exists()


def test_a_builder_and_a_dataset_of_ones_own_resume_and_score(tmp_path):
    read = read_dataset("folder", trees.write_site(tmp_path / "site")[0])
    mine = Dataset("mine", *([replace(r, source=None) for r in p] for p in (read.train, read.test)))
    calls, folder = [], tmp_path / "run"

    def build(classes, backbone="resnet18", weights="pretrained"):
        calls.append((backbone, weights))
        return CRI(classes, narrow_resnet())

    given = {"dataset": mine, "image_size": [32, 16], "backbone": "tiny"}
    with start_run(folder, given, builder=build) as (run, _):
        run.save(Trainer(run.build("my/weights")), epoch=1)
    with start_run(folder, {"dataset": mine}, resume=True, builder=build) as (run, data):
        assert run.epoch == 1 and data.train == mine.train
    (report,) = score_model(load_embedder(folder, build), mine)
    assert report.settings["dataset"] == "mine"
    export_safetensors(load_embedder(folder, build), tmp_path / "export")
    load_embedder(tmp_path / "export", build)
    assert calls[0] == ("tiny", "my/weights") and set(calls[1:]) == {("tiny", "pretrained")}
