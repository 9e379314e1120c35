import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from tests.evaluation.sets import people, write_permutations
from vireid.__main__ import main
from vireid.evaluation import choose_protocol, results_table, score


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("sysu", "llcm"):
        people(name).save(f"{name}.npz")
    replace(people("sysu"), dataset=None).save("unnamed.npz")
    Path("cut.mat").write_bytes(b"MATLAB 5.0")


@pytest.mark.parametrize(
    ("command", "dataset", "options"),
    [
        ("sysu.npz", "sysu", {}),
        ("unnamed.npz --dataset sysu --mode indoor", "sysu", {"mode": "indoor"}),
        (
            "sysu.npz --shots 10 --permutations p.mat",
            "sysu",
            {"shots": 10, "permutations": "p.mat"},
        ),
        (
            "llcm.npz --query visible --variant deen",
            "llcm",
            {"query": "visible", "variant": "deen"},
        ),
        ("llcm.npz --rule standard", "llcm", {"rule": "standard"}),
    ],
)
def test_scores_are_the_librarys(command, dataset, options, capsys):
    items = people(dataset)
    if "permutations" in options:
        write_permutations(items, "p.mat")
    assert main(["score", *command.split(), "--json", "out.json", "--device", "cpu"]) == 0
    report = score(items, choose_protocol(items, **options))
    assert json.loads(Path("out.json").read_text()) == report.to_dict()
    assert capsys.readouterr().out == f"{report}\n"


def test_every_reranker_that_is_named_gets_a_row(capsys):
    main(["score", "llcm.npz", "--rerank", "hhcr", "--rerank", "hhcr_published"])
    printed = capsys.readouterr().out
    assert "\nhhcr " in printed and "\nhhcr_published " in printed


def test_reranking_and_camera_flags(capsys):
    main(["score", "llcm.npz", "--rerank", "hhcr", "--rerank-cameras", "--ignore-cameras"])
    printed = capsys.readouterr().out
    assert "use_cameras=False" in printed
    assert "hhcr: cameras=True" in printed


@pytest.mark.parametrize("kind", ["markdown", "latex", "csv"])
def test_the_table_is_the_librarys(kind, capsys):
    reports = [score(people("vcm", seed)) for seed in range(3)]
    for seed, report in enumerate(reports):
        report.save(f"seed={seed}/report.json")
    files = ["k=1=seed=[01]/report.json", "B=seed=2/report.json", "B=seed=0/report.json"]
    assert main(["table", *files, "--format", kind, "--columns", "mINP", "--decimals", "0"]) == 0
    named = results_table({"k=1": reports[:2], "B": reports[::2]}, columns=["mINP"], decimals=0)
    assert capsys.readouterr().out == getattr(named, f"to_{kind}")()
    main(["table", "seed=0/report.json", "seed=1/report.json"])
    assert capsys.readouterr().out == results_table(reports[:2]).to_markdown()


def test_the_real_sketch_features(reference_data, capsys):
    main(["score", str(reference_data / "sketch/pytorch_result.mat")])
    lines = capsys.readouterr().out.splitlines()
    cells = next(line for line in lines if line.startswith("cosine")).split()
    assert (cells[1], cells[5]) == ("28.0", "29.3")
    assert "names no dataset" in lines[-1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("score absent.npz", "absent.npz"),
        ("score .", "'.'"),
        ("score cut.mat", "cut.mat is neither a whole"),
        ("score unnamed.npz", "SYSU-MM01"),
        ("score sysu.npz --rerank best", "hhcr"),
        ("score sysu.npz --shots 10", "rand_perm_cam.mat"),
        ("score sysu.npz --shots 3", "--shots"),
        ("score sysu.npz --permutations p.mat", "--permutations is only"),
        ("score sysu.npz --query visible", "query cannot be set"),
        ("score sysu.npz --json sysu.npz", "would overwrite"),
        ("table A=absent*.json", "none at absent*.json"),
        ("table A=", "none at"),
        ("table sysu.npz", "sysu.npz is not a whole report"),
        ("table A=sysu.npz llcm.npz", "for every file or for none, got llcm.npz"),
        ("check --dataset market --root .", "invalid choice"),
        ("check --dataset sysu --root absent", "absent"),
    ],
)
def test_bad_input_ends_in_one_line_and_no_scores(command, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    out, error = capsys.readouterr()
    assert (stop.value.code, out, error.count("\n")) == (2, "", 1)
    assert message in error


def test_check_fails_on_an_unreadable_image(capsys):
    for modality in ("visible", "infrared"):
        for person in "abcdef":
            file = Path("own", modality, person, "1.png")
            file.parent.mkdir(parents=True)
            Image.effect_noise((8, 16), 50).save(file)
    command = ["check", "--dataset", "folder", "--root", "own"]
    assert main(command) == 0
    file.write_bytes(b"no image")
    assert main(command) == 1
    assert "1.png" in capsys.readouterr().out


def test_runs_as_a_module():
    command = [sys.executable, "-m", "vireid", "score", "--help"]
    run = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[1], check=True)
    assert b"--rerank" in run.stdout
