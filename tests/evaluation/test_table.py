import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_ind

from tests.evaluation.sets import people
from vireid.evaluation import Report, results_table, save_reports, score
from vireid.metrics import Scores


def run(mean_ap=0.5, rerank=None, **settings):
    """Rank-n is 5 n per cent, and a re-ranker adds 10 to mAP."""
    plain = Scores(np.linspace(0.05, 1, 20), mean_ap, 0.25, 9, 0)
    if rerank is None:
        return Report(plain, None, settings)
    about = {"name": rerank, "cameras": False, "options": {"k": 6}}
    return Report(plain, replace(plain, mean_ap=mean_ap + 0.1), {**settings, "rerank": about})


def cells(table):
    lines = [line for line in table.to_markdown().splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines[:1] + lines[2:]]


def notes(table):
    return [line[2:] for line in table.to_markdown().splitlines() if line.startswith("- ")]


def spreadsheet(table):
    """Quoted fields as text, and the others as numbers."""
    return list(csv.reader(io.StringIO(table.to_csv()), quoting=csv.QUOTE_NONNUMERIC))


@pytest.fixture
def table():
    sysu = {"dataset": "sysu", "trials": 10}
    mine = [run(ap, "gnn", mode="all", flip=True, **sysu) for ap in (0.1, 0.2, 0.6)]
    base = [run(ap, mode=mode, flip=False, **sysu) for ap, mode in ((0.7, "indoor"), (0.4, "all"))]
    return results_table({"Mine": mine, "Base": base}, columns=["mAP"])


def test_runs_are_averaged_and_settings_and_rerankers_kept_apart(table):
    assert cells(table) == [
        ["Method", "Ranking", "all-search: mAP", "indoor: mAP"],
        ["Mine", "cosine", "30.0 ± 26.5", "–"],
        ["Mine", "gnn", "**40.0 ± 26.5**", "–"],
        ["Base", "cosine", "**40.0**", "70.0"],
    ]


def test_each_note_says_where_it_holds(table):
    assert notes(table) == [
        "Throughout: dataset=sysu, trials=10.",
        "For Mine: runs=3, flip=True.",
        "For all-search: mode=all.",
        "For Base: runs=1, flip=False.",
        "For indoor: mode=indoor.",
        "Re-ranker gnn: cameras=False, k=6 (Mine).",
    ]


def test_a_note_on_one_cell_names_its_method_and_setting():
    both = [run(mode="all", flip=False), run(mode="indoor", flip=False)]
    table = results_table({"A": both, "B": [both[0], run(mode="indoor")]})
    assert "For B on indoor: flip=unrecorded." in notes(table)


def test_latex_spans_each_setting_over_its_columns(table):
    lines = replace(table, columns=("rank1", "mean_ap")).to_latex().splitlines()
    assert r"\begin{tabular}{llrrrr}" in lines
    assert r" &  & \multicolumn{2}{c}{all-search} & \multicolumn{2}{c}{indoor} \\" in lines
    assert r"\cmidrule(lr){3-4} \cmidrule(lr){5-6}" in lines
    assert r"Mine & gnn & 5.0 $\pm$ 0.0 & \textbf{40.0 $\pm$ 26.5} & -- & -- \\" in lines
    assert r"For Mine: runs=3, flip=True.\par" in lines


def test_csv_holds_numbers_and_settings(table):
    titles, _, reranked, single, _ = spreadsheet(table)
    assert titles[:6] == ["Method", "Setting", "Ranking", "Runs", "mAP mean", "mAP deviation"]
    assert reranked[:6] == ["Mine", "all-search", "gnn", 3, 40, pytest.approx(700**0.5)]
    assert reranked[7:] == ["mode=all, flip=True, dataset=sysu, trials=10", "cameras=False, k=6"]
    assert single[4:6] == [70, ""]


def test_columns_and_decimals_are_chosen():
    table = results_table(run(), columns=["mINP", "rank10"], decimals=2)
    assert cells(table) == [["Ranking", "mINP", "Rank-10"], ["cosine", "25.00", "50.00"]]


@pytest.mark.parametrize(
    ("name", "values", "headings"),
    [
        ("dataset", ("sysu", "mine"), ["SYSU-MM01", "mine"]),
        ("query", ("visible", "infrared"), ["visible to infrared", "infrared to visible"]),
        ("shots", (1, 10), ["single-shot", "multi-shot"]),
        ("convention", ("seeded", "official"), ["convention=seeded", "convention=official"]),
        ("use_cameras", (True, False), ["use_cameras=True", "use_cameras=False"]),
        ("trials", (10, None), ["trials=10", "trials=None"]),
    ],
)
def test_different_protocols_are_never_averaged(name, values, headings):
    table = results_table([run(**{name: value}) for value in values])
    assert [setting for _, setting in table.summaries] == headings


@pytest.mark.parametrize(
    ("reports", "message"),
    [
        ([run(flip=True), run(flip=False)], "agree on flip"),
        ([run(), run(rerank="gnn")], "agree on rerank"),
        ([run(), run(trained_people=2)], "agree on trained_people"),
        ([run(dataset="regdb", split=split, model="one") for split in (1, 2)], "one model twice"),
    ],
)
def test_what_summarize_refuses_is_refused_by_name(reports, message):
    with pytest.raises(ValueError, match=f"Mine on .*{message}"):
        results_table({"Fine": run(), "Mine": reports})


def test_partial_and_trained_scores_are_marked_in_every_format():
    whole = [run(dataset="regdb", split=split) for split in range(1, 11)]
    leaked = run(dataset="regdb", split=1, trained_people=3)
    table = results_table({"Whole": whole, "Part": whole[:2], "Leak": leaked}, columns="mAP")
    assert [row[1] for row in cells(table)[1:]] == ["50.0 ± 0.0", "50.0 ± 0.0†", "50.0†‡"]
    assert r"Leak & 50.0\rlap{\textsuperscript{$\dagger$$\ddagger$}}" in table.to_latex()
    for text in (table.to_markdown(), table.to_latex(), table.to_csv()):
        assert "PARTIAL: 2 of RegDB's 10 splits" in text
        assert "NOT A TEST SCORE: the model trained on 3" in text


@pytest.mark.parametrize(
    ("name", "markdown", "latex"),
    [
        ("a_b*c|d", r"a\_b\*c\|d", r"a\_b{*}c\textbar{}d"),
        ("<b>&", r"\<b\>\&", r"\textless{}b\textgreater{}\&"),
        ("[1] $5% #{}", r"\[1\] \$5% #{}", r"{[}1{]} \$5\% \#\{\}"),
        (r"\x~^", r"\\x\~^", r"\textbackslash{}x\textasciitilde{}\textasciicircum{}"),
        ("two\r\n\nlines", "two lines", "two lines"),
        ('`a--b"', '\\`a--b"', r"\textasciigrave{}a-{}-b\texttt{\char34}"),
        ("λΩ≤é", "λΩ≤é", r"$\lambda$$\Omega$$\leq$é"),
    ],
)
def test_names_stay_text_in_rows_headings_and_notes(name, markdown, latex):
    table = results_table({name: run(rerank=name, dataset=name), "B": run(dataset="llcm")})
    assert cells(table)[2][:2] == [markdown, markdown]
    assert cells(table)[0][2] == f"{markdown}: Rank-1"
    assert f"- Re-ranker {markdown}: " in table.to_markdown()
    for text in (f"\n{latex} & {latex} & ", f"{{c}}{{{latex}}}", f"Re-ranker {latex}: "):
        assert text in table.to_latex()


@pytest.mark.parametrize(
    "name", ["=1+1", "007", "+SFP", "-x", "@a", "\t=1", "1e5", "'a", "TRUE", "Sept 2"]
)
def test_a_spreadsheet_converts_no_name(name):
    table = results_table({name: run(rerank=name, dataset=name)})
    assert spreadsheet(table)[2][:3] == [f"'{name}"] * 3


@pytest.mark.parametrize("name", ["ScRL", 'a,"b";=1\nc', "Marginal 2", "Zoë"])
def test_other_names_reach_a_spreadsheet_unchanged(name):
    assert spreadsheet(results_table({name: run()}))[1][0] == name


def test_files_and_patterns_give_the_table_of_their_reports(tmp_path):
    reports = [score(people("vcm", seed), rerank="hhcr") for seed in range(3)]
    save_reports(tmp_path / "seeds[1].json", reports[:2])
    reports[2].save(tmp_path / "seed2.json")
    expected = results_table(reports).to_csv()
    assert results_table(str(tmp_path / "seed*.json")).to_csv() == expected
    assert results_table([tmp_path / "seeds[1].json", reports[2]]).to_csv() == expected
    with pytest.raises(ValueError, match=r"seed2\.json is given twice"):
        results_table([tmp_path / "seed2.json", tmp_path / "*.json"])
    with pytest.raises(ValueError, match="a report is given twice"):
        results_table([*reports, reports[0]])


def test_the_suffix_chooses_the_format(tmp_path):
    table = results_table({"Zoë": run()})
    expected = {
        "md": table.to_markdown(),
        "tex": table.to_latex(),
        "csv": f"\ufeff{table.to_csv()}",
    }
    for suffix, text in expected.items():
        table.save(tmp_path / f"table.{suffix}")
        assert (tmp_path / f"table.{suffix}").read_text("utf-8") == text
    with pytest.raises(ValueError, match=r"table\.json must be one of"):
        table.save(tmp_path / "table.json")


@pytest.mark.parametrize(
    ("reports", "options", "message"),
    [
        ([], {}, "at least one report"),
        ({}, {}, "one or more different methods"),
        ({1: run(), "1": run()}, {}, "different methods"),
        ([run().plain], {}, "got Scores"),
        ("absent/*.json", {}, "none at absent"),
        (run(), {"columns": ["rank3"]}, "columns must be one of.*rank3"),
        (run(), {"columns": []}, "at least one figure"),
        (run(), {"decimals": -1}, "decimals"),
    ],
)
def test_bad_input_is_named(reports, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        results_table(reports, **options)


@pytest.mark.parametrize("seed", range(5))
def test_gains_and_their_intervals_are_welchs(seed):
    rng = np.random.default_rng(seed)
    old, new = rng.uniform(0.3, 0.5, 2 + seed), rng.uniform(0.3, 0.9, 3)
    runs = {"Old": list(map(run, old)), "New": list(map(run, new))}
    table = results_table(runs, columns=["mAP"], baseline="Old")
    low, high = ttest_ind(new, old, equal_var=False).confidence_interval()
    expected = 100 * np.array([new.mean() - old.mean(), low, high])
    titles, first, second = spreadsheet(table)
    assert titles[6:9] == ["mAP gain", "mAP gain from", "mAP gain to"]
    assert second[6:9] == pytest.approx(expected, abs=1e-5) and first[6:9] == [""] * 3
    printed = "{:+.1f} ({:+.1f} to {:+.1f})".format(*expected).replace("-", "−")
    assert [row[2] for row in cells(table)] == ["mAP gain", "–", printed]


def test_a_gain_is_over_the_same_ranking_and_one_run_has_no_interval():
    runs = {"Old": run(0.5, "gnn"), "New": run(0.3, "gnn"), "Other": run(0.5, "ecn")}
    table = results_table(runs, columns=["mAP"], baseline="Old")
    assert [row[-1] for row in cells(table)[1:]] == ["–", "–", "−20.0", "−20.0", "+0.0", "–"]


def test_the_best_test_scores_of_each_column_are_bold():
    runs = {"A": run(0.5), "B": run(0.7), "C": run(0.7001), "D": run(0.9, trained_people=3)}
    table = results_table(runs, columns=["mAP"])
    assert [row[1] for row in cells(table)[1:]] == ["50.0", "**70.0**", "**70.0**", "90.0‡"]
    assert table.to_latex().count(r"\textbf{70.0}") == 2
    assert "*" not in str(results_table(runs, bold=False))


def test_a_label_is_set_and_only_warnings_outlast_the_notes():
    runs = {"A": run(0.5), "B": run(0.9, trained_people=3)}
    table = results_table(runs, label="tab:main_1", notes=False)
    assert r"\caption{Scores in per cent.}\label{tab:main_1}" in table.to_latex()
    assert [note[:18] for note in notes(table)] == ["‡ NOT A TEST SCORE"]
    for option in ({"label": "a}b"}, {"baseline": "C"}):
        with pytest.raises(ValueError, match=f"^{next(iter(option))} must"):
            results_table(runs, **option)


def test_regdbs_splits_are_no_seeds_and_give_no_interval():
    runs = {
        name: [run(0.5 + split / 10 + gain, dataset="regdb", split=split) for split in (1, 2, 3)]
        for name, gain in (("Old", 0), ("New", 0.02))
    }
    assert cells(results_table(runs, baseline="Old"))[-1][-1] == "+2.0"
