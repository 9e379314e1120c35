import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.evaluation.sets import (
    official_gallery,
    people,
    plain_mean,
    seeded_gallery,
    write_permutations,
)
from tests.metrics.oracle import CONTAINERS, flat
from tests.rerank.cases import NEED_CAMERAS
from vireid import rerank
from vireid.evaluation import choose_protocol, score
from vireid.features import FeatureSet
from vireid.metrics import evaluate
from vireid.protocols import Protocol

OTHER = {"visible": "infrared", "infrared": "visible"}


def rows_of(items, modality):
    return np.flatnonzero(items.modalities == modality)


@pytest.mark.parametrize(("mode", "cameras"), [("all", (1, 2, 4, 5)), ("indoor", (1, 2))])
@pytest.mark.parametrize(
    ("convention", "shots"), [("seeded", 1), ("official", 1), ("official", 10)]
)
def test_sysu_equals_plain_loops(mode, cameras, convention, shots, tmp_path, device):
    items = people("sysu")
    table = write_permutations(items, tmp_path / "perm.mat")
    draw = partial(official_gallery, table=table, shots=shots)
    draw = seeded_gallery if convention == "seeded" else draw
    trials = [(rows_of(items, "infrared"), draw(items, cameras, trial)) for trial in range(10)]
    options = {"mode": mode, "shots": shots, "convention": convention}
    protocol = choose_protocol(items, permutations=tmp_path / "perm.mat", **options)
    report = score(items, protocol, device=device)
    np.testing.assert_allclose(flat(report.plain), plain_mean(items, trials, "sysu"))
    assert report.settings.items() >= {**options, "trials": 10, "rerank": None}.items()
    assert report.reranked is None


@pytest.mark.parametrize("variant", ["original", "deen", "idkl"])
@pytest.mark.parametrize("query", OTHER)
def test_llcm_equals_plain_loops(variant, query):
    items = people("llcm")
    source = rows_of(items, query)
    trials = [(source, seeded_gallery(items, range(1, 10), t, OTHER[query])) for t in range(10)]
    if (variant, query) == ("deen", "visible"):
        trials = [(sampled, source) for _, sampled in trials]
    if variant == "idkl":
        trials = [(source, rows_of(items, OTHER[query]))]
    protocol = choose_protocol(items, query=query, variant=variant)
    report = score(items, protocol, rerank=lambda q, g: torch.cdist(q, g, p=1))
    expected = partial(plain_mean, items, trials, "llcm", use_cameras=variant != "idkl")
    np.testing.assert_allclose(flat(report.plain), expected())
    manhattan = expected(distance=lambda q, g: np.abs(q[:, None] - g).sum(2))
    np.testing.assert_allclose(flat(report.reranked), manhattan)
    assert report.settings["queries"] == [len(rows) for rows, _ in trials]


@pytest.mark.parametrize("dataset", ["regdb", "vcm", "folder"])
@pytest.mark.parametrize("query", OTHER)
def test_cross_modal_equals_plain_loops(dataset, query):
    items = people(dataset)
    report = score(items, choose_protocol(items, query=query))
    trials = [(rows_of(items, query), rows_of(items, OTHER[query]))]
    expected = plain_mean(items, trials, "standard", use_cameras=dataset == "vcm")
    np.testing.assert_allclose(flat(report.plain), expected)
    assert report.settings["trials"] == 1


def test_rows_in_any_order_and_any_spelling_of_the_name_score_alike():
    items = people("sysu")
    shuffled = replace(items[np.random.default_rng(0).permutation(len(items))], dataset="SYSU-MM01")
    np.testing.assert_allclose(flat(score(shuffled).plain), flat(score(items).plain))


@pytest.mark.parametrize("first_camera", [0, 1])
def test_unnamed_features_with_sysu_cameras_need_a_decision(first_camera):
    items = people("sysu")
    items = replace(items, dataset=None, cameras=items.cameras - 1 + first_camera)
    with pytest.raises(ValueError, match="cameras are those of SYSU-MM01"):
        score(items)
    assert choose_protocol(items, rule="standard").rule == "standard"


@pytest.mark.parametrize("name", rerank.RERANKERS)
def test_every_named_reranker_equals_calling_it_per_trial(name, device):
    items = people("sysu")
    protocol = choose_protocol(items)
    protocol = replace(protocol, galleries=protocol.galleries[:2])
    function = rerank.RERANKERS[name]
    report = score(items, protocol, rerank=name, device=device)
    wrapped = score(
        items,
        protocol,
        rerank=lambda query, gallery, **cameras: function(query, gallery, **cameras),
        rerank_cameras=name in NEED_CAMERAS,
        device=device,
    )
    np.testing.assert_allclose(flat(report.reranked), flat(wrapped.reranked), atol=5e-3)
    assert report.settings["rerank"]["name"] == name
    assert report.settings["rerank"]["cameras"] == (name in NEED_CAMERAS)


@pytest.mark.parametrize("cameras", [False, True])
def test_hhcr_discloses_everything(cameras):
    items = replace(people("sysu"), flip=True)
    report = score(items, rerank=partial(rerank.hhcr, whiten=np.False_), rerank_cameras=cameras)
    assert report.settings["rerank"]["cameras"] == cameras
    np.testing.assert_array_equal(flat(report.plain), flat(score(items).plain))
    settings = json.loads(json.dumps(report.to_dict(), allow_nan=False))["settings"]
    assert [0 < trial["lam"] < 1 for trial in settings["rerank"]["chosen"]] == [True] * 10
    assert settings["rerank"]["cameras"] is cameras
    for text in ("flip=True", f"cameras={cameras}", "whiten=False", "lam=", "\nhhcr "):
        assert text in str(report)


def test_the_papers_method_is_reported_with_its_k():
    report = score(people("sysu"), rerank=partial(rerank.hhcr_published, k1=np.int64(5)))
    assert list(report.rows) == ["cosine", "hhcr_published"]
    assert [trial["k1"] for trial in report.settings["rerank"]["chosen"]] == [5] * 10
    assert "k6=" in str(report) and "whiten" not in str(report)


def test_several_rerankers_each_get_their_row_and_what_cameras_they_can_use():
    items, wide = people("vcm"), partial(rerank.gnn, k1=3, k2=2)
    report = score(
        items, rerank=["hhcr", "hhcr_published", "gnn", "hhcr", wide], rerank_cameras=True
    )
    alone = {
        "hhcr": score(items, rerank="hhcr", rerank_cameras=True),
        "hhcr_published": score(items, rerank="hhcr_published"),
        "gnn": score(items, rerank="gnn"),
        "gnn (2)": score(items, rerank=wide),
    }
    assert list(report.rows) == ["cosine", *alone]
    for name, one in alone.items():
        np.testing.assert_array_equal(flat(report.rows[name]), flat(one.reranked))
        assert f"\n{name} " in str(report)
        assert f"\n{name}: cameras={name == 'hhcr'}" in str(report)


def test_a_callable_gets_cameras_only_if_asked_or_unable_to_do_without():
    items, seen = people("vcm"), []

    def optional(query, gallery, query_cameras=None, gallery_cameras=None, model=torch.nn.ReLU()):  # noqa: B008
        seen.append(gallery_cameras)
        return -query @ gallery.T

    def required(query, gallery, *, query_cameras, gallery_cameras):
        return optional(query, gallery, query_cameras, gallery_cameras)

    calls = [(optional, False), (optional, True), (required, False)]
    said = [score(items, rerank=f, rerank_cameras=on).settings["rerank"] for f, on in calls]
    assert [one["cameras"] for one in said] == [False, True, True]
    assert said[0]["options"] == {"model": "<ReLU>"}
    assert seen[0] is None
    assert seen[1].tolist() == seen[2].tolist() == items.cameras[rows_of(items, "visible")].tolist()


def test_a_callable_that_works_in_place_spoils_nothing():
    def destructive(query, gallery):
        distances = (-query @ gallery.T).numpy()
        query.zero_(), gallery.zero_()
        return distances

    items = people("sysu")
    report = score(items, rerank=destructive)
    np.testing.assert_array_equal(flat(report.reranked), flat(report.plain))
    np.testing.assert_array_equal(items.features, people("sysu").features)


def test_only_the_protocols_rows_are_read():
    items = people("sysu")
    protocol = choose_protocol(items, mode="indoor")
    expected = flat(score(items, protocol).plain)
    items.features[np.isin(items.cameras, (4, 5))] = np.nan
    np.testing.assert_array_equal(flat(score(items, protocol).plain), expected)
    items.features[protocol.query[5]] = 0
    with pytest.raises(ValueError, match=f"row {protocol.query[5]} is"):
        score(items, protocol)


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_under_autocast(container, tmp_path):
    items = people("vcm")
    items = replace(items, features=(10 * items.features).round())
    passed = replace(items, features=CONTAINERS[container](items.features, tmp_path))
    with torch.autocast("cpu"):
        report = score(passed)
    np.testing.assert_allclose(flat(report.plain), flat(score(items).plain))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda items: score(items, rerank="best"), "rerank must be one of"),
        (lambda items: score(items, rerank="hhcr_published", rerank_cameras=True), "cannot use"),
        (lambda items: score(items, rerank=True), "name or a callable"),
        (lambda items: score(items, rerank_cameras=True), "no re-ranker"),
        (lambda items: score(items, rerank=lambda q, g: g @ q.T), "must have shape"),
        (lambda items: score(items, rerank=lambda q, g: 0, rerank_cameras=True), "cannot use"),
        (lambda items: score(items, rerank=partial(rerank.hhcr, query_cameras=[1])), "bind"),
        (lambda items: score(items.features), "needs a FeatureSet"),
        (lambda items: score(replace(items, identities=None)), "needs identities"),
        (lambda items: score(replace(items, modalities=None)), "needs modalities"),
        (lambda items: score(replace(items, cameras=None, dataset="llcm")), "needs cameras"),
        (lambda items: score(items, Protocol("standard", [0], ([999],))), "row 999"),
        (lambda items: choose_protocol(items, mode="indoor"), "mode cannot be set"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(people("vcm"))


@pytest.mark.parametrize("name", ["sysu_like_campus", "llcm2", "regdb-night", "my folder"])
def test_only_a_whole_name_selects_a_benchmark(name):
    items = replace(people("sysu"), dataset=name)
    trials = [(rows_of(items, "infrared"), rows_of(items, "visible"))]
    report = score(items)
    np.testing.assert_allclose(flat(report.plain), plain_mean(items, trials, "standard"))
    assert (report.settings["dataset"], report.settings["rule"]) == (name, "standard")


@pytest.mark.parametrize("spell", [int, float, "cam{}".format, lambda camera: camera - 1])
@pytest.mark.parametrize(
    ("query", "gallery", "rule"),
    [
        ([3, 6], [1, 2, 4, 5], "sysu"),
        ([3, 6], [1, 2], "sysu"),
        ([1, 2, 4, 5, 6, 7, 8, 9], range(1, 10), "llcm"),
    ],
)
def test_evaluate_wants_a_rule_for_a_benchmarks_cameras(query, gallery, rule, spell):
    labels = np.arange(len(query)), np.arange(len(gallery))[::-1]
    cameras = [list(map(spell, side)) for side in (query, gallery)]
    distances = np.ones((len(query), len(gallery)))
    with pytest.raises(ValueError, match=f"set protocol to '{rule}'"):
        evaluate(distances, *labels, *cameras)
    assert evaluate(distances, *labels, *cameras, protocol="standard").scored


def test_a_large_set_is_scored_in_blocks(monkeypatch):
    items, largest, product = people("vcm"), [], torch.mm

    def measured(left, right, **options):
        largest.append(len(left) * right.shape[1])
        return product(left, right, **options)

    whole = flat(score(items).plain)
    monkeypatch.setattr("vireid.evaluation.trials.BLOCK_ELEMENTS", 600, raising=False)
    monkeypatch.setattr(torch, "mm", measured)
    np.testing.assert_allclose(flat(score(items).plain), whole)
    assert len(largest) > 3 and max(largest) <= 600


def test_scores_that_would_mean_nothing_are_refused():
    one = FeatureSet(np.eye(2), ["ann", "ann"], modalities=["infrared", "visible"])
    with pytest.raises(ValueError, match="at least two people, got only 'ann'"):
        score(one)
    two = FeatureSet(np.eye(2), ["ann", "bob"])
    with pytest.raises(ValueError, match="would find itself"):
        score(two, Protocol("standard", [0], ([0, 1],)))


def test_a_protocol_refuses_features_that_it_was_not_chosen_for():
    items = people("vcm")
    protocol, rows = choose_protocol(items), np.arange(len(items))
    for other in (items[np.r_[rows, rows]], items[np.roll(rows, 5)]):
        with pytest.raises(ValueError, match=r"other items.*another order"):
            score(other, protocol)
    renamed = replace(items, identities=items.identities.astype(str))
    assert score(renamed, protocol).plain.mean_ap == score(items).plain.mean_ap


def test_a_named_rule_uses_the_cameras_of_ones_own_data():
    split = {"cameras": [1, 1, 2, 2], "is_query": [True] + [False] * 3, "dataset": "folder"}
    features = FeatureSet([[1, 0], [1, 0], [0, 1], [1, 1]], list("aaab"), **split)
    named = score(features, choose_protocol(features, rule="standard"))
    assert (score(features).plain.cmc[0], named.plain.cmc[0]) == (1, 0)
