import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ablation
import evaluate
import pytest
import regdb
import torch
import train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.data import trees
from vireid.data import read_dataset
from vireid.embedding import load_embedder
from vireid.evaluation import load_report, score
from vireid.export import export_safetensors
from vireid.features import load_features
from vireid.search import Gallery
from vireid.training import Run, Trainer, TrainingError

pytestmark = pytest.mark.usefixtures("narrow_backbones")
ROOT = Path(__file__).parents[2]
SMALL = ["--weights=none", "--image-size", "32", "16"]
SMALL += ["--identities=2", "--instances=2", "--steps-per-epoch=2", "--warmup=1"]
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="exact only on the CPU")


def flags_for(folder, dataset="sysu", epochs=1):
    images, shapes = getattr(trees, f"write_{dataset.replace('folder', 'site')}")(
        folder / "my data"
    )
    data = ["--dataset", dataset, "--root", str(images), "--shapes", str(shapes)]
    return [*SMALL, *data, "--epochs", str(epochs)]


def in_own_process(*arguments, launcher=(), **variables):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
    variables = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": paths, **variables}
    command = [sys.executable, *launcher, str(ROOT / "tests/examples/narrow_train.py"), *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def saved(run):
    state = torch.load(Path(run, "checkpoint.pt"), weights_only=True)
    return state["model"], state["optimizer"]["state"]


@pytest.mark.parametrize(
    ("dataset", "model"),
    [("sysu", "scrl"), ("regdb", "cri"), ("llcm", "baseline"), ("vcm", "scrl"), ("folder", "scrl")],
)
def test_each_layout_trains_and_evaluates(tmp_path, dataset, model):
    run, flags = str(tmp_path / "run"), flags_for(tmp_path, dataset)
    files = set((tmp_path / "my data").rglob("*"))
    trained = train.main([*flags, "--model", model, "--output", run])
    assert set((tmp_path / "my data").rglob("*")) == files
    assert trained.reranked is None and trained.settings["training"]["model"] == model
    assert load_report(f"{run}/report.json").plain.mean_ap == trained.plain.mean_ap
    assert "loss/appearance_id" in EventAccumulator(f"{run}/tensorboard").Reload().Tags()["scalars"]

    outputs = ["--json", f"{run}/hhcr.json", "--features", f"{run}/features.npz"]
    (again,) = evaluate.main([run, "--rerank=hhcr_published", "--rerank=hhcr", *outputs])
    assert list(again.rows) == ["cosine", "hhcr_published", "hhcr"]
    stored = score(load_features(f"{run}/features.npz"))
    assert [again.plain.mean_ap, stored.plain.mean_ap] == pytest.approx([trained.plain.mean_ap] * 2)
    settings = json.loads(Path(run, "hhcr.json").read_text())["settings"]
    assert settings["flip"] is False and "k6" in settings["rerank"]["chosen"][0]
    assert len(evaluate.main([run, "--all"])) == (4 if dataset == "sysu" else 2)


def test_the_defaults_are_the_papers():
    names = ("image_size", "identities", "instances", "epochs", "warmup", "milestones", "rate")
    scrl, cri = train.paper_recipe({}), train.paper_recipe({"model": "cri"})
    assert [scrl[name] for name in names] == [[384, 144], 8, 4, 120, 10, [40, 60], 3.5e-4]
    assert [cri[name] for name in names] == [[288, 144], 10, 4, 160, 10, [80, 120], 3.5e-4]
    agw, caj = (train.paper_recipe({"model": name}) for name in ("agw", "caj"))
    assert [agw[name] for name in names] == [[288, 144], 8, 4, 81, 10, [20, 50], 0.01]
    assert caj == agw | {"model": "caj", "augmentation": "caj", "epochs": 100}
    assert train.paper_recipe({"dataset": "vcm"})["instances"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--warmup=-1"], "warmup must be at least 0"),
        (["--identities=1"], "identities must be at least 2"),
        (["--resume", "--output=mistyped"], "holds no run to resume"),
        (["--epochs=5", "--warmup=10"], "warmup must be at most 5"),
        (["--milestones", "2", "--warmup=10"], "warmup must be at most 2"),
        (["--test-fraction=0.5"], "test_fraction is for the dataset 'folder'"),
    ],
)
def test_bad_flags_are_refused_at_once(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train.main(flags)
    assert not list(tmp_path.iterdir())


def test_a_short_run_reaches_the_full_rate(tmp_path, caplog):
    flags = [flag for flag in flags_for(tmp_path, epochs=5) if flag != "--warmup=1"]
    train.main([*flags, "--model=cri", "--output", str(tmp_path / "run")])
    assert "warmup is shortened to 2" in caplog.text
    rates = EventAccumulator(f"{tmp_path}/run/tensorboard").Reload().Scalars("rate")
    assert [rate.value for rate in rates] == pytest.approx([1.75e-4] + [3.5e-4] * 4)


def test_a_log_file_in_the_folder_stops_nothing(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/train.log").write_text("started")
    train.main([*flags_for(tmp_path), "--cache-gb=0", "--output", f"{tmp_path}/run", "--resume"])
    assert Run.open(tmp_path / "run").epoch == 1


def test_runs_started_in_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    for _ in "ab":
        train.main([*flags_for(tmp_path), "--model=cri"])
    assert len(list(Path("runs").glob("*/checkpoint.pt"))) == 2


def test_a_second_process_is_refused_while_the_first_trains(tmp_path, monkeypatch):
    flags, second, step = [*flags_for(tmp_path), "--output", f"{tmp_path}/run"], [], Trainer.step

    def interrupted(*arguments):
        second[:] = second or [in_own_process(*flags, "--resume")]
        step(*arguments)

    monkeypatch.setattr(Trainer, "step", interrupted)
    train.main(flags)
    assert second[0].returncode and "another process is training" in second[0].stderr


def test_resuming_keeps_earlier_scores(tmp_path):
    run = str(tmp_path / "run")
    train.main([*flags_for(tmp_path), "--output", run])
    evaluate.main([run, "--rerank=hhcr", "--json", f"{run}/report.json"])
    before = Path(run, "report.json").read_bytes()
    train.main(["--output", run, "--resume"])
    assert Path(run, "report.json").read_bytes() == before
    train.main(["--output", run, "--resume", "--epochs=2"])
    assert Path(run, "report.1.json").read_bytes() == before
    assert load_report(f"{run}/report.json").settings["epochs_trained"] == 2


def test_outputs_replace_only_their_own_kind(tmp_path):
    run, gallery, other = str(tmp_path / "run"), tmp_path / "gallery.npz", tmp_path / "config.json"
    train.main([*flags_for(tmp_path), "--output", run])
    for _ in "ab":
        evaluate.main([run, "--features", f"{run}/features.npz", "--json", f"{run}/scores.json"])
    Gallery.load(f"{run}/features.npz").save(gallery)
    other.write_text('{"mine": 1}')
    before = gallery.read_bytes()
    with pytest.raises(FileExistsError, match="would be overwritten"):
        evaluate.main([run, "--features", str(gallery)])
    with pytest.raises(SystemExit):
        evaluate.main([run, "--json", str(other)])
    assert (gallery.read_bytes(), other.read_text()) == (before, '{"mine": 1}')


def test_a_run_keeps_its_people_and_its_dataset(tmp_path):
    run = str(tmp_path / "run")
    train.main([*flags_for(tmp_path, "folder"), "--test-fraction=0.5", "--output", run])
    people = Run.open(run).settings.identities
    trees.write_site(tmp_path / "my data", range(13, 21))
    report = train.main(["--output", run, "--resume", "--epochs=2"])
    assert Run.open(run).settings.identities == people and 4 < len(people) < 8
    assert report.settings["queries"] == [2 * (20 - len(people))]
    images, shapes = trees.write_site(tmp_path / "elsewhere", site=1)
    with pytest.raises(ValueError, match="none of the model's training pictures"):
        train.main(["--output", run, "--resume", f"--root={images}", f"--shapes={shapes}"])


def test_a_test_set_that_cannot_be_scored_is_refused_before_training(tmp_path):
    flags = [*flags_for(tmp_path, "folder"), "--output", str(tmp_path / "run")]
    with pytest.raises(ValueError, match=r"at least two test people.*fraction of") as caught:
        train.main([*flags, "--test-fraction=0.05"])
    assert not (tmp_path / "run/checkpoint.pt").exists()
    advised = re.search(r"fraction of ([\d.]+)", str(caught.value))[1]
    assert train.main([*flags, "--test-fraction", advised]).settings["queries"] == [4]
    assert train.main([*flags, "--test-fraction=0", "--output", f"{tmp_path}/all"]) is None


@on_cpu
@pytest.mark.parametrize("interruption", ["finished", "step 4", "save 1", "save 3"])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, interruption):
    flags, whole, cut = flags_for(tmp_path, epochs=3), str(tmp_path / "a"), str(tmp_path / "b")
    train.main([*flags, "--output", whole])
    if interruption == "finished":
        train.main([*flags, "--epochs", "1", "--output", cut])
        flags = ["--epochs", "3"]  # The run remembers the rest.
    else:
        assert in_own_process(*flags, "--output", cut, KILL_AT=interruption).returncode == 9
    train.main([*flags, "--output", cut, "--resume"])
    torch.testing.assert_close(saved(cut), saved(whole), atol=0, rtol=0)
    assert not list(Path(cut).glob("*.partial"))


def test_a_run_is_never_overwritten_or_resumed_as_something_else(tmp_path):
    flags = [*flags_for(tmp_path), "--output", str(tmp_path / "run")]
    train.main(flags)
    before = (tmp_path / "run/checkpoint.pt").read_bytes()
    with pytest.raises(FileExistsError, match="never overwrites"):
        train.main(flags)
    with pytest.raises(ValueError, match="seed 0, so it cannot resume with 5"):
        train.main([*flags, "--resume", "--seed", "5"])
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == before


def test_a_collapsed_run_stops_and_keeps_its_last_good_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(
        train, "augment_batch", lambda b, _: b._replace(images=torch.ones(b.images.shape))
    )
    with pytest.raises(TrainingError, match="collapsed"):
        train.main([*flags_for(tmp_path), "--model", "cri", "--output", str(tmp_path / "run")])
    assert Run.open(tmp_path / "run").epoch == 0


def test_evaluation_refuses_what_it_cannot_honestly_score(tmp_path):
    run = str(tmp_path / "run")
    with pytest.raises(SystemExit, match=r"checkpoint\.pt"):
        evaluate.run_command(lambda: evaluate.main([run]))
    train.main([*flags_for(tmp_path, "regdb"), "--output", run])
    lists = tmp_path / "my data/images/idx"
    other = Path(shutil.copytree(lists.parent, tmp_path / "other"), "idx")
    for file in lists.glob("*_2.txt"):
        shutil.copy(file, other / file.name.replace("_2", "_1"))
    with pytest.raises(ValueError, match=r"trained on \d test identities"):
        evaluate.main([run, "--root", str(other.parent)])
    export_safetensors(load_embedder(run), f"{run}/model.safetensors")
    with pytest.raises(ValueError, match=r"trained on \d test identities"):
        evaluate.main(
            [f"{run}/model.safetensors", "--root", f"{tmp_path}/my data/images", "--split=2"]
        )
    with pytest.raises(ValueError, match="one model"):
        evaluate.main([run, run])
    with pytest.raises(ValueError, match="mode cannot be set for RegDB"):
        evaluate.main([run, "--mode", "indoor"])


def test_each_hhcr_ablation_is_one_option(tmp_path):
    run = str(tmp_path / "run")
    train.main([*flags_for(tmp_path), "--output", run])
    for part in ("heterogeneous", "homogeneous", "symmetric"):
        (report,) = evaluate.main([run, "--rerank", "hhcr_published", "--without", part])
        assert report.settings["rerank"]["options"][part] is False


def test_regdb_trains_one_model_per_split(tmp_path, capsys):
    regdb.main(
        [*flags_for(tmp_path, "regdb"), "--splits", "1", "2", "--output", str(tmp_path / "r")]
    )
    content = json.loads((tmp_path / "r/report.json").read_text())
    assert [report["settings"]["split"] for report in content["reports"]] == [1, 1, 2, 2]
    assert [s["settings"]["query"] for s in content["summaries"]] == ["infrared", "visible"]
    assert "2 of RegDB's 10 splits" in capsys.readouterr().out


def test_the_ablation_prints_table_5(tmp_path, capsys):
    output = ["--output", str(tmp_path / "table"), "--seeds", "0", "1", "--alone", "shape"]
    ablation.main([*flags_for(tmp_path), *output])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][2:]
    assert [row.count("±") for row in rows] == [3] * 7
    assert ["alone" in row for row in rows] == [False] + [False, True] * 3
    assert Run.open(tmp_path / "table/sfp-isr-seed1").load_model().afe is None


@on_cpu
def test_torchrun_trains_and_scores_as_one_process_does(tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    run = str(tmp_path / "run")
    result = in_own_process(
        *flags_for(tmp_path), "--output", run, launcher=launcher, OMP_NUM_THREADS="1"
    )
    assert result.returncode == 0, result.stderr
    shared, (alone,) = load_report(f"{run}/report.json"), evaluate.main([run])
    assert shared.settings["training"]["processes"] == 2
    assert shared.plain.mean_ap == pytest.approx(alone.plain.mean_ap)
    assert shared.plain.cmc == pytest.approx(alone.plain.cmc)


@pytest.mark.parametrize(("model", "rows"), [("agw", 8), ("caj", 12)])
def test_agw_and_caj_train_with_their_own_recipes(tmp_path, monkeypatch, model, rows):
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: seen.append(given) or step(*given))
    flags = [*flags_for(tmp_path), "--precision=float32"]
    train.main([*flags, "--model", model, "--output", str(tmp_path / "run")])
    trainer, images, *_ = seen[0]
    body, head = trainer.optimizer.param_groups
    assert (len(images), body["lr"], head["lr"], body["nesterov"]) == (rows, 0.01, 0.1, True)
    assert len(head["params"]) == 3 and trainer.model.heads["appearance"].metric.form == model
    assert any(".query." in name for name in Run.open(tmp_path / "run").load_model().state_dict())
    assert train.main(["--output", str(tmp_path / "run"), "--resume", "--epochs=2"])


@pytest.mark.parametrize("dataset", ["sysu", "folder"])
def test_validation_people_are_neither_trained_nor_tested(tmp_path, dataset):
    run, flags = str(tmp_path / "run"), flags_for(tmp_path, dataset, epochs=2)
    whole = read_dataset(dataset, tmp_path / "my data/images")
    train.main([*flags, "--val-fraction=0.5", "--output", run])
    train.main(["--output", run, "--resume", "--epochs=3"])
    settings = Run.open(run).settings
    people = sorted(settings.identities + settings.validation)
    assert people == sorted({record.identity for record in whole.train}) and settings.validation
    scores = [
        e.value for e in EventAccumulator(f"{run}/tensorboard").Reload().Scalars("validation/mAP")
    ]
    assert Run.open(f"{run}/best.pt").epoch == 1 + scores.index(max(scores))
    evaluate.main([f"{run}/best.pt", "--features", f"{run}/features.npz"])
    tested = set(load_features(f"{run}/features.npz").identities.tolist())
    assert tested == {record.identity for record in whole.test}


@pytest.mark.parametrize("source", ["run", "export"])
def test_fine_tuning_starts_from_the_source_and_remembers_its_people(tmp_path, source, caplog):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    train.main([*flags_for(tmp_path, "folder"), "--model=cri", "--output", first])
    export_safetensors(load_embedder(first), tmp_path / "export")
    images, _ = trees.write_site(tmp_path / "new", range(1, 21), site=1)
    weights = first if source == "run" else str(tmp_path / "export")
    flags = ["--dataset=folder", f"--root={images}", "--identities=2", "--steps-per-epoch=1"]
    flags += ["--weights", weights, "--epochs=1", "--warmup=1", "--rate=1e-9", "--output", second]
    with pytest.raises(ValueError, match=r"--same-people.*--new-people"):
        train.main(flags)
    train.main([*flags, "--new-people"])
    (old, _), (new, _), settings = saved(first), saved(second), Run.open(second).settings
    assert (settings.model, settings.image_size, settings.resample) == ("cri", (32, 16), "bilinear")
    torch.testing.assert_close(*(each["appearance.stages.3.0.conv1.weight"] for each in (old, new)))
    assert (
        "heads.appearance.classifier" if source == "run" else "Left out: nothing"
    ) in caplog.text
    (report,) = evaluate.main([second, "--root", str(tmp_path / "my data/images")])
    assert (report.settings["people"], report.settings["left_out"]) == (3, 9)


def test_a_model_of_ones_own_goes_through_the_scripts(tmp_path):
    (tmp_path / "mine.py").write_text("from tests.models.test_models import Mine as build")
    run, builder = str(tmp_path / "run"), f"--builder={tmp_path}/mine.py"
    flags = [*flags_for(tmp_path), builder, "--output", run]
    train.main(flags)
    trained = train.main([*flags, "--resume", "--epochs=2"])
    assert evaluate.main([run, builder])[0].plain.mean_ap == trained.plain.mean_ap
    assert b"mine.py" not in Path(run, "checkpoint.pt").read_bytes()
    with pytest.raises(ValueError, match="--builder"):
        evaluate.main([run])
