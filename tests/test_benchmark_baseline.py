import ast
import copy
import importlib
from pathlib import Path

import pytest
import torch
from paper_style import PaperTrainer, paper_style

from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.models import ScRL
from vireid.training import Trainer

ROOT = Path(__file__).parents[1]


def test_the_paper_style_network_is_the_same_network():
    model, (images, infrared, shapes, labels) = as_if_trained(ScRL(3, narrow_resnet())), batch()
    results = []
    for network in (paper_style(copy.deepcopy(model.double())), model):
        terms = network.losses(network(images.double(), infrared, shapes.double()), labels)
        sum(terms.values()).backward()
        results.append((terms, network.state_dict(), [p.grad for p in network.parameters()]))
    torch.testing.assert_close(*results)


def test_no_fast_stem_or_attention_is_left():
    layers = {type(layer).__name__ for layer in paper_style(ScRL(3, narrow_resnet())).modules()}
    assert layers >= {"PlainStem", "PlainStems", "DenseAttention"}
    assert not layers & {"OneStem", "TwoStems", "CrossAttention"}


def test_the_paper_style_trainer_takes_the_same_steps(monkeypatch):
    monkeypatch.setattr("paper_style.DEVICE", torch.device("cpu"))
    model, (images, infrared, shapes, labels) = as_if_trained(ScRL(3, narrow_resnet())), batch()
    trainers = PaperTrainer(copy.deepcopy(model.double())), Trainer(model, device="cpu")
    for trainer in trainers:
        for factor in (1.0, 0.5):
            trainer.scale_rates(factor)
            trainer.step(images.double(), infrared, labels, shapes.double())
    plain, fast = (trainer.model.state_dict() for trainer in trainers)
    for name in plain:  # On average, since Adam magnifies the rounding of a gradient near zero.
        assert (plain[name] - fast[name]).abs().double().mean() < 1e-5, name


# The script that fits the re-ranker's constants has to set them.
SCRIPTS = sorted({*ROOT.glob("benchmarks/*.py")} - {ROOT / "benchmarks/rerank_constants.py"})


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_benchmarks_use_public_names_only(script):
    forbidden = {"unittest", "unittest.mock", *(path.stem for path in ROOT.glob("examples/*.py"))}
    for node in ast.walk(ast.parse(script.read_text("utf-8"))):
        if isinstance(node, ast.Attribute):
            assert node.attr != "__class__"
            assert not node.attr.startswith("_") or node.attr.endswith("__")
        elif isinstance(node, ast.Import):
            assert forbidden.isdisjoint(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.module not in forbidden
            if node.module.startswith("vireid."):
                assert node.module.count(".") == 1 and "._" not in node.module
                public = importlib.import_module(node.module).__all__
                assert {alias.name for alias in node.names} <= set(public)
