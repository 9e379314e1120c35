"""On a GPU, small work costs what it launches and waits for. Lower a limit when you beat it."""

from functools import partial

import pytest
import torch

from tests.models.small import as_if_trained, batch, narrow_resnet
from tests.operations import count_operations
from tests.workloads import RANKING
from vireid.models import InferenceNetwork, ScRL, inference
from vireid.rerank import hhcr, hhcr_trials
from vireid.rerank.graph import search
from vireid.training import Trainer

# The most operators and waits.
LIMITS = {
    "hhcr": (382, 12),
    "hhcr_published": (356, 25),
    "k_reciprocal": (237, 21),
    "ca_jaccard": (222, 21),
    "gnn": (218, 22),
    "camera_gnn": (270, 10),
    "gcr": (234, 5),
    "ecn": (182, 21),
    "aim": (125, 11),
    "alpha_qe": (39, 2),
    "hhcr with cameras": (566, 16),
    "hhcr_topk": (385, 12),
    "hhcr_trials": (760, 23),
    "PreparedGallery": (182, 9),
    "one query": (14, 1),
    "choose_threshold": (41, 10),
    "evaluate": (37, 5),
    "SYSU": (387, 13),
    "a further SYSU trial": (336, 7),
    "training": (1022, 0),
    "embedding in torch.float32": (101, 0),
    "embedding in torch.float16": (135, 1),
}
SLACK = 1.05  # Versions of torch split some functions into operators differently.


@pytest.fixture(autouse=True)
def paths_of_a_gpu(monkeypatch):
    monkeypatch.setitem(search.MOST_SORTED, "cpu", search.MOST_SORTED["cuda"])
    monkeypatch.setattr("vireid.metrics.scores._is_on_gpu", lambda _: True)
    monkeypatch.setattr("vireid.models.inference.CPU_CHUNK_PIXELS", 2**30)


def check(name, work):
    (operators, waits), (usual_operators, most_waits) = count_operations(work), LIMITS[name]
    assert usual_operators / 2 < operators <= SLACK * usual_operators and waits <= most_waits


@pytest.mark.parametrize("name", RANKING)
def test_ranking(name):
    check(name, RANKING[name]("cpu"))


def test_sysu_sizes():
    query, gallery = torch.randn(3803, 300), torch.randn(301, 300)
    assert count_operations(partial(hhcr, query, gallery)).operators <= 400
    check("SYSU", partial(hhcr, query, gallery))
    trials = hhcr_trials(query, [gallery] * 2)
    next(trials)
    check("a further SYSU trial", partial(next, trials))


def test_a_training_step():
    images, infrared, shapes, labels = batch()
    trainer = Trainer(ScRL(3, narrow_resnet()), device="cpu")
    step = partial(trainer.step, images, infrared, labels, shapes)
    step()
    check("training", step)


@pytest.mark.parametrize("precision", [torch.float32, torch.float16], ids=str)
def test_an_embedding_batch(precision, monkeypatch):
    monkeypatch.setattr(inference, "FIRST_COMPARED", 0)
    network = InferenceNetwork(as_if_trained(ScRL(3, narrow_resnet())), precision=precision)
    check(f"embedding in {precision}", partial(network, *batch()[:2]))
