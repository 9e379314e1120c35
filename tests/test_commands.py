import subprocess
import sys
from pathlib import Path

import pytest

from tests.data import trees
from tests.examples.test_train import SMALL
from vireid import __version__
from vireid._utils import track
from vireid.commands import COMMANDS, main
from vireid.features import load_features

pytestmark = pytest.mark.usefixtures("narrow_backbones")


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, _ = trees.write_site(tmp_path)
    data = ["--dataset=folder", f"--root={images}", "--model=cri", "--epochs=1"]
    assert main(["train", *SMALL, *data, "--output=run"]) == 0
    return images


def test_help_and_version_load_no_torch():
    code = f"""
import contextlib, sys
from vireid.commands import main
for line in [["--version"], ["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main(line)
assert not {{"torch", "numpy"}} & set(sys.modules)
"""
    root = Path(__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert result.returncode == 0 and result.stdout.startswith(f"vireid {__version__}\n")
    assert all(f"usage: vireid {name}" in result.stdout for name in COMMANDS)


def test_embedded_people_are_found_as_their_folder_is(site, capsys):
    picture = str(next((site / "visible/3").glob("*.jpg")))
    (site / "infrared").rename("night")
    main(["embed", "run", str(site), "--output=people.npz"])
    capsys.readouterr()
    for people in (str(site), "people.npz"):
        main(["search", "run", people, picture, "--modality=visible", "--top=1"])
        assert capsys.readouterr().out == f"{picture}: 3 (1.000)\n"
    for _ in range(2):
        main(["embed", "run", "night", "--modality=infrared", "--output=night.npz"])
    assert len(load_features("night.npz")) == len(list(Path("night").rglob("*.jpg")))
    assert not Path("gallery.npz").exists()


def test_an_export_evaluates_as_its_run_does(site, capsys):
    main(["export", "run"])
    assert Path("run/model.onnx").exists()
    scores = []
    for model in ("run", "run/model.safetensors"):
        main(["evaluate", model, "--dataset=folder", f"--root={site}"])
        scores.append(capsys.readouterr().out.splitlines()[-1])
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embed run images --output=run/checkpoint.pt", "would be overwritten"),
        ("embed run run --modality=visible --output=a.npz", "found none"),
        ("search absent images images", "expected a trained model"),
        ("search run images images --gallery=g.npz", "--gallery needs --false-accepts"),
        ("search run images images --false-accepts=0", "between 0 and 1"),
        ("train --model=other", "model must be one of"),
        ("export run", 'pip install "vireid[export]"'),
    ],
)
def test_bad_input_ends_in_one_line(site, line, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_progress_in_a_log_file_is_a_few_lines(capsys, monkeypatch):
    clock = iter(range(0, 10**6, 10))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    assert len(list(track(range(1000), "Working", 1000, None))) == 1000
    assert 1 <= capsys.readouterr().err.count("Working") <= 4
