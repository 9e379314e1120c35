"""One call of everything that ranks. Each entry takes a device and gives the call, ready to run."""

from functools import partial

import torch

from vireid.metrics import choose_threshold, evaluate
from vireid.rerank import RERANKERS, PreparedGallery, hhcr, hhcr_topk, hhcr_trials

QUERIES, ITEMS, PEOPLE = 120, 60, 20
IDS = torch.arange(QUERIES) % PEOPLE, torch.arange(ITEMS) % PEOPLE
CAMERAS = {"query_cameras": [3, 6, 6] * 40, "gallery_cameras": [1, 2, 4] * 20}


def features(device):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    people = draw(PEOPLE, 300)
    return [(people[ids] + draw(len(ids), 300)).to(device) for ids in IDS]


def on_features(function, *args, **options):
    return lambda device: partial(function, *features(device), *args, **options)


def one_query(device):
    query, gallery = features(device)
    return partial(PreparedGallery(gallery).topk, query[:1], 2)


def scoring(device):
    distances = torch.cdist(*features("cpu")).to(device)
    return lambda: evaluate(distances, *IDS, **CAMERAS, protocol="sysu").cmc


RANKING = {
    name: on_features(function, **CAMERAS if name in ("ca_jaccard", "camera_gnn", "gcr") else {})
    for name, function in RERANKERS.items()
} | {
    "hhcr with cameras": on_features(hhcr, **CAMERAS),
    "hhcr_topk": on_features(hhcr_topk, 5),
    "hhcr_trials": on_features(lambda q, g: [t.distances for t in hhcr_trials(q, [g, g])]),
    "PreparedGallery": on_features(lambda q, g: PreparedGallery(g).distances(q)),
    "one query": one_query,
    "choose_threshold": on_features(choose_threshold, *IDS),
    "evaluate": scoring,
}
