import numpy as np
import rerank_accuracy
import rerank_constants
import rerank_groups

from tests.rerank.cases import people
from vireid.features import FeatureSet
from vireid.rerank import adaptive, hhcr


def test_the_table_scores_both_kinds_of_file_with_each_step_off(tmp_path, capsys):
    case = people(20, 4, 3, noise=1.5)
    ids = np.arange(20).repeat(4), np.arange(20).repeat(3)
    np.savez(
        tmp_path / "a", query=case.query, gallery=case.gallery, query_ids=ids[0], gallery_ids=ids[1]
    )
    features = FeatureSet(
        np.concatenate(case.pair), np.concatenate(ids), is_query=np.arange(140) < 80
    )
    features.save(tmp_path / "b.npz")
    rerank_accuracy.main([str(tmp_path)])
    printed = capsys.readouterr().out
    rows = {line[:38].strip(): line[38:].split() for line in printed.splitlines()}
    assert "all against all: 6 cases" in printed and "fewer: 8 cases" in printed
    assert "PreparedGallery, with a sample" in rows and f"{tmp_path}: 2 cases" in printed
    assert rows["cosine"][1] == f"{case.mean_ap():.1f}"
    for step in rerank_accuracy.HHCR_STEPS:
        expected = case.mean_ap(hhcr(*case.pair, **{step: False}))
        assert rows[f"hhcr, {step}=False"][1] == f"{expected:.1f}"


def write_case(file, seed=0):
    case, ids = people(20, 4, 3, noise=1.5, seed=seed), np.arange(20)
    np.savez(
        file,
        query=case.query,
        gallery=case.gallery,
        query_ids=ids.repeat(4),
        gallery_ids=ids.repeat(3),
    )


def test_a_still_person_fills_half_of_a_side_and_is_not_scored(tmp_path):
    write_case(tmp_path / "a")
    in_gallery, in_queries, _ = rerank_groups.site_cases(rerank_groups.stored_cases(tmp_path))
    for long, other in (in_gallery.sides[::-1], in_queries.sides):
        still = long.identities[-1]
        assert (long.identities == still).mean() > 0.5 and still not in other.identities


def test_the_fit_finds_a_peak_and_leaves_the_constants_alone(tmp_path, capsys, monkeypatch):
    points = np.random.default_rng(0).uniform(-1, 1, (20, 2))
    peak = rerank_constants.best_point(points, -((points - [0.3, -2]) ** 2).sum(axis=1))
    np.testing.assert_allclose(peak, [0.3, -1])
    monkeypatch.setattr(rerank_constants, "generated_cases", list)
    for seed, name in enumerate("ab"):
        write_case(tmp_path / name, seed)
    before = dict(vars(adaptive))
    rerank_constants.main([str(tmp_path), "--trials=4"])
    assert "without each source" in capsys.readouterr().out and vars(adaptive) == before
