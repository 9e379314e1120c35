import numpy as np
import pytest
import torch

from tests.metrics.oracle import CONTAINERS
from vireid.features import FeatureSet
from vireid.metrics import choose_threshold
from vireid.search import Gallery


def people(seed=0):
    rng = np.random.default_rng(seed)
    centres, ids = rng.normal(size=(14, 8)), (rng.integers(14, size=60), rng.integers(12, size=45))
    features = [(10 * (centres[side] + rng.normal(0, 0.6, (len(side), 8)))).round() for side in ids]
    return *features, *ids


def plain_attempts(query, gallery, query_ids, gallery_ids, per):
    genuine, impostor = [], []
    for feature, person in zip(query, query_ids, strict=True):
        cosines = [
            feature @ item / np.linalg.norm(feature) / np.linalg.norm(item) for item in gallery
        ]
        own = [value for value, other in zip(cosines, gallery_ids, strict=True) if other == person]
        rest = [value for value, other in zip(cosines, gallery_ids, strict=True) if other != person]
        impostor += rest if per == "pair" else [max(rest)]
        if per == "pair":
            genuine += own
        elif own:
            genuine.append(max(own) if max(own) > max(rest) else -np.inf)
    return np.array(genuine), np.array(impostor)


@pytest.mark.parametrize("per", ["search", "pair"])
@pytest.mark.parametrize("rate", [0, 0.05, 0.3, 0.99])
def test_no_threshold_accepts_more_within_the_rate(per, rate, device):
    query, *rest = people()
    genuine, impostor = plain_attempts(query, *rest, per)
    point = choose_threshold(torch.tensor(query).to(device), *rest, false_accept_rate=rate, per=per)
    candidates = [value for value in (*genuine, 2) if np.mean(impostor >= value) <= rate]
    assert point.true_accept_rate == pytest.approx(np.mean(genuine >= min(candidates)))
    assert point.false_accept_rate == pytest.approx(np.mean(impostor >= point.threshold))
    assert rate - 1.01 / len(impostor) < point.false_accept_rate <= rate


@pytest.mark.parametrize("per", ["search", "pair"])
def test_more_pairs_than_one_block_holds_give_the_same_point(per, device):
    query, gallery, query_ids, ids = people()
    options = {"false_accept_rate": 0.05, "per": per}
    expected = choose_threshold(query, gallery, query_ids, ids, **options)
    query = torch.tensor(query.repeat(60, 0)).to(device)
    many = query, gallery.repeat(60, 0), query_ids.repeat(60), ids.repeat(60)
    assert choose_threshold(*many, **options) == pytest.approx(expected, abs=1e-6)


def test_a_gallery_search_has_the_promised_rates():
    query, items, query_ids, ids = people()
    point = choose_threshold(query, items, query_ids, ids, false_accept_rate=0.2)

    def answer(feature, enrolled):
        gallery = Gallery()
        gallery.add(FeatureSet(items, ids)[enrolled])
        return [
            match.identity for match in gallery.search([feature], 1, threshold=point.threshold)[0]
        ]

    searches = list(zip(query, query_ids, strict=True))
    true = [
        answer(feature, slice(None)) == [person] for feature, person in searches if person in ids
    ]
    false = [answer(feature, ids != person) != [] for feature, person in searches]
    assert (np.mean(true), np.mean(false)) == pytest.approx(point[1:])


def test_tied_impostors_are_refused_together():
    point = choose_threshold(
        [[1, 0]] * 10, [[1, 0], [1, 1]], [0] * 10, [0, 1], false_accept_rate=0.5
    )
    assert point[1:] == (1, 0)


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_under_autocast(container, tmp_path):
    query, gallery, *ids = people()
    expected = choose_threshold(query, gallery, *ids, per="pair")
    passed = [CONTAINERS[container](side, tmp_path) for side in (query, gallery)]
    with torch.autocast("cpu"):
        assert choose_threshold(*passed, *ids, per="pair") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"false_accept_rate": 1}, "fraction"),
        ({"false_accept_rate": np.nan}, "fraction"),
        ({"false_accept_rate": 0.001}, "at least 1000 attempts by strangers to measure, got 60"),
        ({"per": "image"}, "per must be one of"),
        ({"gallery": np.ones((45, 3))}, "equally wide"),
        ({"gallery": np.zeros((45, 8))}, "zero vector"),
        ({"gallery_ids": np.full(45, 99)}, "both correct and wrong"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = dict(zip(["query", "gallery", "query_ids", "gallery_ids"], people(), strict=True))
    with pytest.raises(ValueError, match=message):
        choose_threshold(**{**arguments, **changes})
