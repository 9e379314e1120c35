import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vireid.embedding import load_embedder
from vireid.features import load_features
from vireid.search import Gallery
from vireid.training import Run, RunSettings, Trainer

SCRIPT = Path(__file__).parents[2] / "examples/search.py"


@pytest.mark.usefixtures("narrow_backbones")
def test_a_table_takes_over_its_pictures_from_an_older_gallery(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = RunSettings(["x", "y"], "baseline", "resnet18", image_size=(32, 16))
    Run.create("run", settings).save(Trainer(settings.build()), epoch=0)
    rng, kinds = np.random.default_rng(0), ("visible", "infrared")
    for file in (f"{name}-{kind}.png" for name in "abcde" for kind in kinds):
        Image.fromarray(rng.integers(256, size=(4, 2, 3), dtype="u1")).save(file)
    gallery, day = Gallery(), [f"{name}-visible.png" for name in "abcde"]
    gallery.add(load_embedder("run").embed(day, "visible", identities=list("abcde")))
    gallery.save("gallery.npz")

    monkeypatch.setattr(sys, "argv", ["search", "run", "t.csv", day[0], "--false-accepts=0.5"])
    for names in ("abcd", "abc"):
        rows = [f"{name}-{kind}.png,{name},{kind}" for name in names for kind in kinds]
        Path("t.csv").write_text("\n".join(["path,identity,modality", *rows]))
        runpy.run_path(str(SCRIPT), run_name="__main__")
        assert "enrolled from elsewhere: e\n" in capsys.readouterr().out
    assert set(load_features("gallery.npz").identities) == set("abce")
