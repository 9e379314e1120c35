import json
from pathlib import Path

import numpy as np
import pytest

from tests.evaluation.sets import people
from vireid.evaluation import Report, load_report, save_reports, score, summarize
from vireid.metrics import Scores

STORED = Path(__file__).parents[1] / "fixtures/report-v1.json"


def run(mean_ap=0.5, **settings):
    return Report(Scores(np.linspace(0.05, 1, 20), mean_ap, 0.25, 9, 0), None, settings)


def test_the_table_is_in_per_cent():
    assert str(run()).split()[-7:] == ["cosine", "5.0", "25.0", "50.0", "100.0", "50.0", "25.0"]


def test_a_saved_report_reopens_unchanged(tmp_path):
    report = score(people("vcm"), rerank="hhcr")
    report.save(tmp_path / "report.json")
    again = load_report(tmp_path / "report.json")
    assert (again.to_dict(), str(again)) == (report.to_dict(), str(report))


def test_the_stored_report_opens():
    report = load_report(STORED)
    assert (report.plain.mean_ap, report.reranked.mean_ap) == (0.75, 1.0)
    assert report.to_dict() == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 1, "pla', "not a whole"), ("[]", "not a whole"), ('{"version": 2}', "version")],
)
def test_a_bad_report_is_named(text, message, tmp_path):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_report(tmp_path / "report.json")


def test_mean_and_sample_deviation():
    summary = summarize(run(value, dataset="sysu", seed=value) for value in (0.1, 0.2, 0.6))
    assert summary.plain["mean_ap"] == pytest.approx((0.3, 0.07**0.5))
    assert (summary.runs, summary.partial, summary.reranked) == (3, None, None)
    assert "seed" not in summary.settings
    assert "30.0 ± 26.5" in str(summary)
    assert json.loads(json.dumps(summary.to_dict()))["plain"]["rank5"]["mean"] == pytest.approx(
        0.25
    )


def test_one_run_has_no_spread_and_is_called_one_run():
    summary = summarize([run()])
    assert summary.plain["mean_ap"] == (0.5, None)
    assert str(summary).startswith("One run\n")


@pytest.mark.parametrize(
    ("splits", "partial"),
    [
        (range(1, 11), None),
        ([*range(1, 11)] * 2, None),
        ([1] * 10, "1 of RegDB's 10 splits"),
        ([*range(1, 11), 1], "some of RegDB's splits have fewer runs than others"),
    ],
)
def test_regdb_needs_all_ten_splits(splits, partial):
    assert summarize(run(dataset="regdb", split=split) for split in splits).partial == partial


def test_one_model_on_several_regdb_splits_is_refused():
    with pytest.raises(ValueError, match="trained on"):
        summarize(run(dataset="regdb", split=split, model="same") for split in (1, 2))


def test_what_hhcr_chose_may_differ_but_the_protocol_may_not():
    reports = [score(people("vcm", seed), rerank="hhcr") for seed in range(2)]
    mean = np.mean([report.reranked.mean_ap for report in reports])
    assert summarize(reports).reranked["mean_ap"].mean == pytest.approx(mean)
    with pytest.raises(ValueError, match="agree on rerank"):
        summarize([reports[0], score(people("vcm"))])
    with pytest.raises(ValueError, match="agree on query"):
        summarize([run(query="visible"), run(query="infrared")])
    with pytest.raises(ValueError, match="one method"):
        summarize(run(training={"model": "scrl", "ablation": name}) for name in (None, "sfp"))
    with pytest.raises(ValueError, match="at least one"):
        summarize([])


def test_several_rerankers_are_saved_opened_and_summarized(tmp_path):
    names = ["hhcr", "hhcr_published", "gnn"]
    reports = [score(people("vcm", seed), rerank=names) for seed in range(2)]
    reports[0].save(tmp_path / "report.json")
    assert load_report(tmp_path / "report.json").to_dict() == reports[0].to_dict()
    summary = summarize(reports)
    for name in names:
        mean = np.mean([report.rows[name].mean_ap for report in reports])
        assert summary.rows[name]["mean_ap"].mean == pytest.approx(mean)
        assert f"\n{name} " in str(summary)
    assert len(summary.to_dict()["also_reranked"]) == 2
    with pytest.raises(ValueError, match="agree on also_rerank"):
        summarize([reports[0], score(people("vcm", 1), rerank=names[:2])])


def test_a_file_of_several_reports_opens(tmp_path):
    reports = [run(0.1, query="visible"), run(0.2, query="visible")]
    save_reports(tmp_path / "all.json", reports, [summarize(reports)])
    assert [r.to_dict() for r in load_report(tmp_path / "all.json")] == [
        r.to_dict() for r in reports
    ]


def test_without_replace_no_score_is_lost(tmp_path):
    file, items = tmp_path / "report.json", people("vcm")
    for rerank in ("gnn", None):
        save_reports(file, [score(items, rerank=rerank)], replace=False)
        assert list(load_report(file).rows) == ["cosine", "gnn"]
    save_reports(file, [score(items, rerank="hhcr")], replace=False)
    kept = {path.name: list(load_report(path).rows)[1] for path in tmp_path.iterdir()}
    assert kept == {"report.1.json": "gnn", "report.json": "hhcr"}
