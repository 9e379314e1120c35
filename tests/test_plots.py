import io
import pickle
import sys
from dataclasses import replace
from functools import partial

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

from tests.metrics.oracle import CONTAINERS
from vireid.evaluation import score
from vireid.features import FeatureSet, load_features
from vireid.metrics import evaluate
from vireid.plots import plot_activations, plot_cmc, plot_distances, plot_ranking, plot_tsne

AWKWARD = r"_$\notmaths$"


@pytest.fixture
def items(tmp_path):
    """One query and three gallery items, from a feature file; image n has the grey level 50 n."""
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for number, path in enumerate(paths):
        Image.new("L", (8, 16), 50 * number).save(path)
    people = FeatureSet(np.eye(4), [AWKWARD, "007", AWKWARD, "7"], [3, 2, 1, 1], paths=paths)
    people.save(tmp_path / "people.npz")
    return load_features(tmp_path / "people.npz")


def shown(figure):
    return [int(image.get_array()[0, 0, 0]) // 50 for image in figure.axes[0].images]


def test_ranking_shows_each_order_with_marks_that_need_no_colour(items, device):
    distances = {"before": [[1, 2, 3]], "after": torch.tensor([[2, 1, 2]], device=device)}
    figure = plot_ranking(items[:1], items[1:], distances)
    axes = figure.axes[0]
    assert shown(figure) == [0, 1, 2, 3, 2, 1, 3]
    assert "".join(text.get_text() for text in axes.texts if text.get_text() in "✓✗") == "✗✓✗✓✗✗"
    right = [False, True, False, True, False, False]
    assert [patch.get_linestyle() == "-" for patch in axes.patches] == right
    assert [patch.get_edgecolor()[1] > patch.get_edgecolor()[0] for patch in axes.patches] == right


def test_ranking_can_hide_what_a_rule_excludes_and_pick_rows(items):
    assert shown(plot_ranking(items[:1], items[1:], [[1, 2, 3]], rule="sysu")) == [0, 2, 3]
    assert shown(plot_ranking(items, items, np.eye(4)[::-1] * -1, rows=[2], k=1)) == [2, 1]


def test_users_text_stays_text_and_no_state_changes(items):
    before = repr(matplotlib.rcParams)
    scores = evaluate(torch.tensor([[2.0, 1.0]]), [1], [1, 2])
    for figure in (
        plot_ranking(items[:1], items[1:], {AWKWARD: [[1, 2, 3]]}),
        plot_cmc({AWKWARD: scores}),
        plot_distances({AWKWARD: [[2.0, 1.0]]}, [1], [1, 2]),
        plot_activations(items.paths, {AWKWARD: torch.rand(4, 2, 3, 3)}),
    ):
        figure.savefig(io.BytesIO(), dpi=30)
        assert any(AWKWARD in text.get_text() for text in figure.findobj(matplotlib.text.Text))
        assert figure.canvas.manager is None
    assert repr(matplotlib.rcParams) == before


def test_cmc_curves_are_per_cent_and_differ_in_marker():
    first, second = evaluate([[2, 1]], [1], [1, 2], max_rank=2), evaluate([[1, 2]], [1], [1, 2])
    lines = plot_cmc({"a": first, "b": second}).axes[0].lines
    assert lines[0].get_xydata().tolist() == [[1, 0], [2, 100]]
    assert lines[0].get_marker() != lines[1].get_marker()


@pytest.mark.parametrize("container", CONTAINERS)
def test_histograms_split_the_pairs(container, tmp_path):
    distances = CONTAINERS[container](np.array([[0.0, 60, 60], [30, 0, 60]]), tmp_path)
    same, different = plot_distances(distances, [1, 2], [1, 2, 3]).axes[0].patches
    assert same.get_data().values[0] == 100
    assert different.get_data().values[[30, 59]].tolist() == [25, 75]
    assert different.get_hatch() and not same.get_hatch()


@pytest.mark.parametrize("distances", [[[1.0, 1.0]], [[1.0, np.inf]], [[1.0, 1 + 2e-16]]])
def test_histograms_of_degenerate_distances(distances):
    assert plot_distances(distances, [1], [1, 2]).axes[0].patches[0].get_data().values.sum() == 100


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGB", (8, 16), (100, 100, 100)),
        np.full((16, 8, 3), 100, np.uint8),
        torch.full((3, 16, 8), 100, dtype=torch.uint8),
        torch.full((3, 16, 8), 100 / 255, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_heat_is_brightest_where_the_map_is_strongest(image, device):
    maps = torch.zeros(2, 3, 4, 2, dtype=torch.float16, device=device)
    maps[0, 1, 0, 1] = -300  # Its square is beyond float16.
    figure = plot_activations([image, image], maps.requires_grad_())
    plain, hot, _, level = (drawn.get_array().mean(2) for drawn in figure.axes[0].images)
    assert (plain == 100).all()
    assert hot[0, -1] == hot.max() > hot[-1, 0] == level.min() == level.max()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda i: plot_ranking(i[:1], i[1:], np.ones((3, 1))), r"shape \(1, 3\)"),
        (lambda i: plot_ranking(i[:1], i[1:], [[1, np.nan, 2]]), "NaN"),
        (lambda i: plot_ranking(i, replace(i, paths=None), np.eye(4)), "needs paths"),
        (lambda i: plot_ranking(i, i, np.eye(4), rows=[4]), "rows must be"),
        (lambda i: plot_ranking(i, i, np.eye(4), rows=[0] * 999), "at most 2000"),
        (lambda i: plot_ranking(i, i, {}), "at least one"),
        (lambda i: plot_cmc([0.5, 1]), "Scores"),
        (lambda i: plot_distances([[np.nan]], [1], [1]), "NaN"),
        (lambda i: plot_activations(i.paths, torch.ones(3, 1, 2, 2)), "one per image"),
        (lambda i: plot_activations(i.paths, torch.ones(4, 1, 2, 2) / 0), "finite"),
        (lambda i: plot_activations(-torch.ones(1, 3, 8, 4), np.ones((1, 1, 2, 2))), "normalis"),
    ],
)
def test_bad_input_is_named(call, message, items):
    with pytest.raises((ValueError, TypeError), match=message):
        call(items)


def test_a_missing_matplotlib_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"pip install .*plot"):
        plot_distances([[1.0]], [1], [1])


@pytest.mark.parametrize(
    ("size", "patches", "leading", "grid"),
    [
        ((288, 144), (18, 9), 0, None),
        ((288, 144), (18, 9), 9, None),
        ((288, 144), (20, 10), 5, None),  # 14 pixels leave a remainder.
        ((288, 144), (9, 5), 0, None),  # 32 pixels, padded as in Swin.
        ((288, 144), (24, 12), 1, (24, 12)),
        ((64, 32), (8, 4), 5, None),
        ((56, 112), (4, 8), 1, None),
        ((256, 128), (21, 10), 1, (21, 10)),  # Overlapping.
    ],
)
def test_tokens_are_drawn_as_the_map_that_they_flatten(size, patches, leading, grid):
    images, maps = torch.rand(1, 3, *size), torch.rand(1, 3, *patches)
    tokens = torch.cat([torch.full((1, leading, 3), 99.0), maps.flatten(2).mT], dim=1)
    figure = plot_activations(images, {"map": maps, "tokens": tokens.numpy()}, grid=grid)
    _, expected, got = (drawn.get_array() for drawn in figure.axes[0].images)
    assert np.allclose(got, expected)


def test_tokens_that_fit_no_grid_are_refused():
    tall, wide = torch.rand(3, 64, 32), torch.rand(3, 32, 64)
    with pytest.raises(ValueError, match=r"100 tokens to pictures of 64×32.*grid="):
        plot_activations([tall], torch.rand(1, 100, 4))
    with pytest.raises(ValueError, match="no one grid"):
        plot_activations([tall, wide], torch.rand(2, 33, 4))
    with pytest.raises(ValueError, match="grid must have at most 33"):
        plot_activations([tall], torch.rand(1, 33, 4), grid=(9, 4))


def crowd(people=12, images=3):
    """Well separated people, named "_$0$" and so on, with ``images`` in each modality."""
    numbers = np.arange(people).repeat(2 * images)
    features = np.eye(people)[numbers] + np.random.default_rng(0).normal(0, 0.05, (len(numbers), 1))
    modalities = ["visible", "infrared"] * (people * images)
    return FeatureSet(features, [f"_${number}$" for number in numbers], modalities=modalities)


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def points(axes):
    return np.concatenate([dots.get_offsets() for dots in axes.collections])


@pytest.fixture(params=["cmc", "distances", "ranking", "activations", "tsne"])
def draw(request, items):
    return {
        "cmc": partial(plot_cmc, evaluate([[2, 1]], [1], [1, 2])),
        "distances": partial(plot_distances, [[2.0, 1.0]], [1], [1, 2]),
        "ranking": partial(plot_ranking, items[:1], items[1:], [[1, 2, 3]]),
        "activations": partial(plot_activations, items.paths[:1], torch.rand(1, 2, 3, 3)),
        "tsne": partial(plot_tsne, crowd(2)),
    }[request.param]


def saved(figure, kind):
    figure.savefig(file := io.BytesIO(), format=kind, dpi=30)
    return file.getvalue()


def test_no_type_3_font_is_embedded_and_no_setting_changes(draw):
    with matplotlib.rc_context({"pdf.fonttype": 3, "ps.fonttype": 3}):
        figure = draw()
        pdf, eps = saved(figure, "pdf"), saved(figure, "eps")
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf
        assert b"/FontType 42" in eps and b"/FontType 3" not in eps
        assert matplotlib.rcParams["pdf.fonttype"] == matplotlib.rcParams["ps.fonttype"] == 3


def test_a_figure_can_be_sent_to_another_process():
    figure = pickle.loads(pickle.dumps(plot_distances([[2.0, 1.0]], [1], [1, 2])))
    assert figure.axes[0].figure is figure and b"/FontFile2" in saved(figure, "pdf")


def test_a_plot_goes_into_the_callers_axes_and_their_figure_is_left_as_it_is(draw):
    figure = Figure()
    left, right = figure.subfigures(1, 2)[0].subplots(1, 2)
    assert draw(ax=right) is figure
    assert (figure.axes, left.has_data(), right.has_data()) == ([left, right], False, True)
    assert "savefig" not in vars(figure)
    with pytest.raises(TypeError, match="ax must be a matplotlib Axes"):
        draw(ax=figure)


def test_a_page_of_a_longer_pdf_is_written_for_that_files_fonts():
    figure, files = plot_distances([[1.0]], [1], [1]), (io.BytesIO(), io.BytesIO())
    for file, save in zip(files, (figure.savefig, partial(Figure.savefig, figure)), strict=True):
        with PdfPages(file, metadata={"CreationDate": None}) as pages:
            save(pages, format="pdf")
    assert files[0].getvalue() == files[1].getvalue()


def test_panels_take_the_given_axes_or_the_place_of_one():
    draw = partial(plot_distances, {"a": [[1.0]], "b": [[2.0]]}, [1], [1])
    figure = Figure()
    row = figure.subplots(1, 3)
    place = row[2].get_position()
    draw(ax=row[:2])
    draw(ax=row[2])
    assert [axes.get_title() for axes in figure.axes] == ["a", "b", "a", "b"]
    first, second = (axes.get_position() for axes in figure.axes[2:])
    assert (first.x0, second.x1) == pytest.approx((place.x0, place.x1))
    draw(ax=(free := figure.add_axes((0, 0, 1, 1))))
    assert [axes.get_title() for axes in free.child_axes] == ["a", "b"]
    with pytest.raises(ValueError, match=r"one per panel \(2\); got 3"):
        draw(ax=row)


def test_a_report_gives_a_curve_for_each_row_beside_the_callers_own():
    report = score(crowd(), rerank="gnn")
    leaked = replace(report, reranked=None, settings={"trained_people": 2})
    axes = Figure().subplots()
    axes.plot([1, 2], label="mine")
    plot_cmc({AWKWARD: report}, ax=axes)
    plot_cmc(leaked, ax=axes)
    names = ["mine", f"{AWKWARD}, cosine", f"{AWKWARD}, gnn", "cosine (NOT A TEST SCORE)"]
    assert [text.split(":")[0] for text in legend(axes)] == names
    assert len({line.get_marker() for line in axes.lines}) == 4
    saved(axes.figure, "png")  # It would fail if a name were read as maths.


def test_tsne_shows_people_by_colour_and_modalities_by_marker():
    people = crowd()
    people = people[(people.modalities == "visible") | (np.arange(len(people)) >= 12)]
    axes = plot_tsne(people, images=2).axes[0]
    assert legend(axes)[:2] == ["Visible", "Infrared"]
    assert set(legend(axes)[2:]) == {f"_${number}$" for number in range(2, 12)}
    assert not any(text.get_parse_math() for text in axes.get_legend().get_texts())
    visible, infrared = axes.collections
    assert len(visible.get_paths()[0]) > len(infrared.get_paths()[0]) == 4  # A closed triangle.
    colours = np.concatenate([visible.get_facecolors(), infrared.get_facecolors()])
    assert np.unique(colours, axis=0, return_counts=True)[1].tolist() == [4] * 10
    nearest = np.linalg.norm(points(axes)[:, None] - points(axes), axis=2).argsort()[:, 1]
    assert (colours[nearest] == colours).all()


def test_tsne_follows_its_seed_alone():
    np.random.seed(0)
    first, again, other = (points(plot_tsne(crowd(3), seed=seed).axes[0]) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.allclose(first, other)
    assert np.random.random() == np.random.RandomState(0).random()


def test_tsne_panels_give_a_person_the_colour_of_the_legend():
    people = crowd(3)
    figure = plot_tsne({"a": people, AWKWARD: people[::-1]}, people=["_$2$", "_$0$"])
    keys = [key.get_color() for key in figure.axes[1].get_legend().legend_handles[2:]]
    assert legend(figure.axes[1])[2:] == ["_$2$", "_$0$"]
    assert np.allclose([axes.collections[0].get_facecolors()[-1] for axes in figure.axes], keys)
    saved(figure, "png")


@pytest.mark.parametrize("people", ["_$2$", {"_$2$"}])
def test_tsne_shows_one_name_or_a_set_of_them(people):
    legend = plot_tsne(crowd(3), people=people).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()[2:]] == ["_$2$"]


def test_tsne_of_a_collapsed_model_and_of_many_people():
    collapsed = replace(crowd(21, 1), features=np.ones((42, 4)))
    axes = plot_tsne(collapsed, people=99).axes[0]
    assert np.isfinite(points(axes)).all() and legend(axes) == ["Visible", "Infrared"]
    assert len(np.unique(axes.collections[0].get_facecolors(), axis=0)) == 21


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (np.eye(3), {}, "needs a FeatureSet"),
        (replace(crowd(), modalities=None), {}, "needs modalities"),
        (crowd(), {"people": ["nobody"]}, "people must be.*nobody"),
        (crowd(), {"people": 0}, "people must be at least 1"),
        (crowd(), {"images": 0}, "images must be at least 1"),
        (crowd()[:1], {}, "at least two images"),
        (replace(crowd(1), features=np.eye(6) * [1, 1, 1, 0, 1, 1]), {}, "row 3"),
    ],
)
def test_bad_input_to_tsne_is_named(features, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot_tsne(features, **options)


def test_a_missing_scikit_learn_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.manifold", None)
    with pytest.raises(ImportError, match=r"pip install .*plot"):
        plot_tsne(crowd())
