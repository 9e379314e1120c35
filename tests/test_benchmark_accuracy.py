import numpy as np
import rerank_accuracy

from tests.rerank.cases import people
from vireid.features import FeatureSet
from vireid.rerank import hhcr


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
    assert "2 cases" in printed
    assert rows["cosine"][1] == f"{case.mean_ap():.1f}"
    for step in rerank_accuracy.HHCR_STEPS:
        expected = case.mean_ap(hhcr(*case.pair, **{step: False}))
        assert rows[f"hhcr, {step}=False"][1] == f"{expected:.1f}"
