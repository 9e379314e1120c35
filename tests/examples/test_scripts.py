import ast
import importlib
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import train
from PIL import Image

from tests.data import trees
from tests.examples.test_train import SMALL
from vireid.features import load_features

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_quickstart(run_script):
    output = run_script("quickstart", "--steps", 2)
    assert re.search(r"Rank-1.*mAP.*mINP\ncosine .*\nhhcr ", output)
    assert Image.open("quickstart.png").width > 500


@pytest.mark.parametrize("backbone", ["convnext", "vit"])
def test_other_backbones_learn(run_script, backbone):
    output = run_script("other_backbone", backbone, "--steps", 100)
    before, after = map(float, re.findall(r"[\d.]+(?= before| after)", output))
    assert "Output unchanged: True" in output and after > 1.2 * before


def test_feature_file(run_script):
    rows = re.findall(r"^(?:cosine|hhcr) +([\d. ]+)$", run_script("feature_file"), re.MULTILINE)
    plain, reranked = (float(row.split()[4]) for row in rows)
    assert reranked > plain + 5


@pytest.mark.usefixtures("narrow_backbones")
def test_the_journey_from_own_pictures_to_an_exported_model(run_script, tmp_path):
    images, shapes = trees.write_site(tmp_path / "people")
    picture = next(path for path in images.rglob("*.*") if "infrared" in path.parts)
    assert "Held out" in run_script("own_dataset", images, "--shapes", shapes)
    data = ["--dataset=folder", f"--root={images}", f"--shapes={shapes}"]
    train.main([*SMALL, *data, "--epochs=1", "--output=run"])

    found = run_script("search", "run", images, picture, "--false-accepts", 0.5)
    assert f"{picture}: " in found and Path("gallery.npz").exists()
    for folder in list(images.glob("*/1")):
        shutil.rmtree(folder)
    run_script(
        "search", "run", images, picture := next(images.rglob("*.jpg")), "--false-accepts", 0.5
    )
    assert set(load_features("gallery.npz").identities) == set(map(str, range(2, 13)))
    run_script("evaluate", "run", "--features", "features.npz")
    run_script("pictures", "run", "features.npz")
    assert len([Image.open(path).verify() for path in Path("pictures").iterdir()]) == 5
    assert float(run_script("export", "run", picture).split()[-1]) < 1e-4


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_a_script_imports_public_names_and_no_other_script(script):
    siblings = {path.stem for path in EXAMPLES.glob("*.py")}
    for node in ast.walk(ast.parse(script.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert not siblings & {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.module not in siblings
            if node.module.startswith("vireid"):
                assert node.module.count(".") == 1 and "._" not in node.module
                public = importlib.import_module(node.module).__all__
                assert {alias.name for alias in node.names} <= set(public)
