import ast
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from tests.data.trees import picture, write_folder
from vireid import data
from vireid.data import check_dataset, load_shape, read_folder

SCRIPT = Path(__file__).parents[2] / "examples" / "make_shapes.py"
MODEL = """
from torch import nn

def build_model():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1))
"""


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    """Flags for a segmenter fitted to people who are not in the tree."""
    folder = tmp_path_factory.mktemp("segmenter")
    (folder / "model.py").write_text(MODEL)
    torch.manual_seed(0)
    model = runpy.run_path(str(folder / "model.py"))["build_model"]()
    rng = np.random.default_rng(0)
    pairs = [picture(identity, identity % 2, rng) for identity in range(100, 124)]
    images, masks = (torch.stack([to_tensor(pair[side]) for pair in pairs]) for side in (0, 1))
    images = normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(images), masks).backward()
        optimizer.step()
    torch.save(model.state_dict(), folder / "weights.pt")
    return ["--model", folder / "model.py", "--weights", folder / "weights.pt", "--size", 32, 16]


@pytest.fixture
def make_shapes(monkeypatch):
    def run(*flags):
        monkeypatch.setattr("sys.argv", ["make_shapes.py", *map(str, flags)])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run


def test_maps_match_the_true_silhouettes_and_the_reader_finds_them(
    make_shapes, segmenter, tmp_path
):
    root, truth = write_folder(tmp_path)
    made = tmp_path / "my maps"
    shutil.copy(root / "visible/Bo/0.jpg", root / "visible/Bo/0.jpeg")
    make_shapes(root, made, *segmenter)
    dataset = read_folder(root, made, test_fraction=0)
    assert check_dataset(dataset).ok
    for record in dataset.train:
        expected = load_shape(truth / record.paths[0].relative_to(root).with_suffix(".png")) > 127
        found = load_shape(record.shape_paths[0]) > 127
        assert (expected & found).sum() / (expected | found).sum() > 0.9
    with Image.open(made / "contact_sheet.png") as sheet:
        assert sheet.width > 1000 and np.std(sheet) > 50


def test_it_resumes_after_a_full_disk_and_a_bad_image(
    make_shapes, segmenter, tmp_path, monkeypatch
):
    root, _ = write_folder(tmp_path)
    made = root / "maps"
    room = iter(range(10, -1, -1))

    def sync(_):
        if not next(room):
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space"):
        patch.setattr("os.fsync", sync)
        make_shapes(root, made, *segmenter)
    kept = {path: path.stat().st_ino for path in made.rglob("*.*")}
    assert sorted(path.suffix for path in kept) == [".json", ".jsonl"] + [".png"] * 9
    (root / "visible/Bo/1.jpg").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"Bo.1\.jpg cannot be read"):
        make_shapes(root, made, *segmenter)
    assert len(list(made.glob("*/*/*.png"))) == 39
    assert all(path.stat().st_ino == inode for path, inode in kept.items())


def test_it_never_mixes_its_maps_with_other_files(make_shapes, segmenter, tmp_path):
    root, truth = write_folder(tmp_path)
    make_shapes(root, tmp_path / "maps", *segmenter)
    for flags in ([truth], [root], [tmp_path / "maps", "--classes", 0]):
        with pytest.raises(SystemExit, match=r"name a new folder|no images"):
            make_shapes(root, *flags, *segmenter)


@pytest.mark.parametrize("log", ["make_shapes.log", "slurm-7.out", "logs/out.txt"])
def test_a_log_in_the_output_folder_is_no_obstacle(make_shapes, segmenter, tmp_path, log):
    root, _ = write_folder(tmp_path)
    log = tmp_path / "maps" / log
    log.parent.mkdir(parents=True)
    log.write_text("started")
    make_shapes(root, tmp_path / "maps", *segmenter)
    assert len(list(tmp_path.glob("maps/*/*/*.png"))) == 40
    assert log.read_text() == "started"


@pytest.mark.parametrize("name", ["visible/Bo/0.npy", "settings.json"])
def test_other_arrays_and_settings_are_an_obstacle(make_shapes, segmenter, tmp_path, name):
    root, _ = write_folder(tmp_path)
    (tmp_path / "maps/visible/Bo").mkdir(parents=True)
    (tmp_path / "maps" / name).write_text("mine")
    with pytest.raises(SystemExit, match="name a new folder"):
        make_shapes(root, tmp_path / "maps", *segmenter)


def test_a_wrong_class_is_named_before_anything_is_written(make_shapes, segmenter, tmp_path):
    root, _ = write_folder(tmp_path)
    with pytest.raises(SystemExit, match="classes must be one of 0, 1; got 15"):
        make_shapes(root, tmp_path / "maps", *segmenter, "--classes", 15)
    assert not (tmp_path / "maps").exists()


def test_the_function_leaves_its_model_alone_and_lists_bad_images(tmp_path):
    Image.new("RGB", (10, 24), "white").save(tmp_path / "a.jpg")
    (tmp_path / "b.jpg").write_bytes(b"")
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2))
    maps, (fault,), _ = data.make_shapes(tmp_path, tmp_path / "maps", model, size=(8, 4))
    assert maps == {tmp_path / "a.jpg": tmp_path / "maps/a.png"} and "b.jpg" in fault
    assert model.training and not model[1].running_mean.any()


def test_the_script_imports_public_names_only():
    nodes = ast.walk(ast.parse(SCRIPT.read_text("utf-8")))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith("vireid")} == {"vireid.data"}


def test_pickled_models_are_not_loaded(make_shapes, segmenter, tmp_path):
    root, _ = write_folder(tmp_path)
    torch.save(torch.nn.Conv2d(3, 1, 1), tmp_path / "whole.pt")
    with pytest.raises(SystemExit, match=r"whole\.pt.*pickled"):
        make_shapes(root, tmp_path / "maps", *segmenter, "--weights", tmp_path / "whole.pt")


@pytest.mark.parametrize("flag", [["--weights", "w.pt"], ["--classes", 1], ["--size", 384, 192]])
def test_options_for_another_model_are_refused_with_the_default(make_shapes, tmp_path, flag):
    with pytest.raises(SystemExit, match=f"default model takes no {flag[0][2:]};"):
        make_shapes(tmp_path, tmp_path / "maps", *flag)


def test_a_failed_download_is_one_line_and_ties_no_folder(make_shapes, tmp_path, monkeypatch):
    pytest.importorskip("transformers")

    def fail(*_):
        raise RuntimeError("several\nlines")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    Image.new("RGB", (10, 24)).save(tmp_path / "a.jpg")
    with pytest.raises(SystemExit, match=r"\Aerror: .*sam2.* could be downloaded.*\Z"):
        make_shapes(tmp_path, tmp_path / "maps")
    assert not (tmp_path / "maps").exists()


def test_a_missing_extra_gives_the_install_command(make_shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    Image.new("RGB", (10, 24)).save(tmp_path / "a.jpg")
    with pytest.raises(SystemExit, match=r"pip install .*\[shapes\]"):
        make_shapes(tmp_path, tmp_path / "maps")


def test_unsure_maps_are_named_on_screen(make_shapes, segmenter, tmp_path, capsys):
    root, _ = write_folder(tmp_path)
    make_shapes(root, tmp_path / "sure", *segmenter)
    assert "unsure" not in capsys.readouterr().out.replace(str(tmp_path), "")
    state = torch.load(segmenter[3], weights_only=True)
    torch.save({key: 0 * value for key, value in state.items()}, tmp_path / "blind.pt")
    make_shapes(root, tmp_path / "maps", *segmenter, "--weights", tmp_path / "blind.pt")
    printed = capsys.readouterr().out
    assert "unsure of 40" in printed and printed.count(str(root)) == 10
