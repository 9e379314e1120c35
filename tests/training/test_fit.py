import runpy
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.data import trees
from tests.models.small import narrow_resnet
from vireid.commands import run as command
from vireid.data import Dataset, augment_batch, read_dataset
from vireid.embedding import load_embedder
from vireid.evaluation import summarize
from vireid.export import export_safetensors
from vireid.models import CRI
from vireid.training import RECIPES, Run, fit

pytestmark = pytest.mark.usefixtures("narrow_backbones")
SMALL = {"weights": "none", "image_size": (32, 16), "identities": 2, "steps_per_epoch": 2}
RECIPE = replace(RECIPES["baseline"], **SMALL, epochs=2, warmup=1)
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="exact only on the CPU")


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A dataset that no reader of the library has made."""
    monkeypatch.chdir(tmp_path)
    read = read_dataset("folder", trees.write_site(tmp_path / "site")[0])
    return Dataset("mine", *([replace(r, source=None) for r in p] for p in (read.train, read.test)))


@on_cpu
def test_a_run_with_everything_its_own_resumes_exactly(mine):
    own = {
        "augmentation": partial(augment_batch, recipe="cri"),
        "optimizer": partial(torch.optim.AdamW, lr=1e-3),
        "extra_losses": {"size": lambda branches, *_: branches["appearance"].pooled.mean()},
    }
    recipe, steps = replace(RECIPE, **own, ema=0.9), []
    whole = fit(recipe, mine, "a", after_step=lambda _, *place: steps.append(place))
    fit(recipe, mine, "b", epochs=1)
    with pytest.raises(ValueError, match="its own augmentation"):
        fit(RECIPE, mine, "b", resume=True)
    with pytest.raises(ValueError, match="Dataset of your own"):
        fit(recipe, None, "b", resume=True)
    resumed = fit(recipe, mine, "b", resume=True)
    a, b = (torch.load(f"{name}/checkpoint.pt") for name in "ab")
    for part in ("model", "average"):
        torch.testing.assert_close(a[part], b[part], atol=0, rtol=0)
    assert steps == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert resumed.plain.mean_ap == whole.plain.mean_ap and whole.settings["dataset"] == "mine"
    name = "heads.appearance.neck.weight"
    scored = load_embedder("a").model.state_dict()[name]
    assert scored.equal(a["average"][f"module.{name}"]) and not scored.equal(a["model"][name])


def test_a_builder_gets_the_backbone_and_the_weights(mine):
    calls = []

    def build(classes, backbone="resnet18", weights="pretrained"):
        calls.append((backbone, weights))
        return CRI(classes, narrow_resnet())

    fit(RECIPE, mine, "run", builder=build, backbone="tiny", weights="my/weights")
    export_safetensors(load_embedder("run", build), "export")
    load_embedder("export", build)
    assert calls[0] == ("tiny", "my/weights") and set(calls[1:]) == {("tiny", "pretrained")}
    with pytest.raises(ValueError, match="takes no backbone"):
        fit(RECIPE, mine, "other", builder=lambda classes: build(classes), backbone="tiny")


def test_fit_leaves_global_state_alone_and_refuses_unknown_keywords(mine):
    before = torch.get_rng_state()
    fit(RECIPE, mine, "run")
    assert torch.get_rng_state().equal(before) and not torch.backends.cudnn.benchmark
    with pytest.raises(ValueError, match="got 'epoch'"):
        fit(RECIPE, mine, "other", epoch=3)


def test_only_runs_of_one_recipe_are_averaged(mine):
    changes = [{}, {"seed": 1}, {"rate": 1e-3}]
    reports = [fit(RECIPE, mine, f"run{n}", **change) for n, change in enumerate(changes)]
    assert summarize(reports[:2]).runs == 2
    with pytest.raises(ValueError, match="one method, got rate"):
        summarize(reports)


@on_cpu
@pytest.mark.parametrize("able", [True, False])
def test_a_stored_run_keeps_its_precision(mine, monkeypatch, able):
    seen, step = [], lambda trainer, *_: seen.append(trainer.precision)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": able})
    fit(RECIPE, mine, "run", epochs=1, after_step=step)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": not able})
    fit(RECIPE, mine, "run", resume=True, after_step=step)
    assert seen == [torch.bfloat16 if able else torch.float32] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="no flock")
def test_a_mount_without_locks_runs_and_resumes(mine, monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    fit(RECIPE, mine, "run", epochs=1)
    fit(RECIPE, mine, "run", resume=True)
    assert Run.open("run").epoch == 2 and not Path("run/.lock").exists()


def test_the_example_of_a_new_paper_trains_and_evaluates(tmp_path, monkeypatch, capsys):
    script = Path(__file__).parents[2] / "examples/new_paper.py"
    images, _ = trees.write_site(tmp_path)
    (images / "infrared").rename(images / "thermal")
    monkeypatch.setattr(sys, "argv", ["", str(images), f"{tmp_path}/run", "none"])
    runpy.run_path(str(script), run_name="__main__")
    trained = capsys.readouterr().out
    flags = [f"--builder={script}", f"--reader={script}", f"--root={images}"]
    command("evaluate", [f"{tmp_path}/run", *flags])
    assert capsys.readouterr().out == trained and len(script.read_text().splitlines()) < 60
