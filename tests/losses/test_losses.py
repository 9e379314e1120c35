import math
from functools import partial
from itertools import combinations

import pytest
import torch

from vireid.losses import (
    HeteroCentreTripletLoss,
    TripletLoss,
    WRTLoss,
    centre_separation_loss,
    contrastive_loss,
    hetero_centre_triplet_loss,
    sfp_feature_loss,
    sfp_gated_loss,
    sfp_prototype_loss,
    triplet_loss,
    wrt_loss,
)

PAIRS = torch.tensor([0, 0, 1, 1])


def hetero_centre(features, labels):
    infrared = torch.arange(len(labels), device=labels.device) % 3 == 0
    return hetero_centre_triplet_loss(features, labels, infrared, margin=2.0)


BY_LABEL = [wrt_loss, partial(wrt_loss, form="agw"), partial(wrt_loss, form="caj"), triplet_loss]
BY_LABEL.append(partial(centre_separation_loss, margin=2.0))
METRICS = [*BY_LABEL, hetero_centre, contrastive_loss]


def anchors(features, labels, own_positive=False):
    rows, labels = features.tolist(), labels.tolist()
    for i, row in enumerate(rows):
        others = [(math.dist(row, rows[j]), j) for j in range(len(rows)) if own_positive or j != i]
        positive = [d for d, j in others if labels[j] == labels[i]]
        negative = [d for d, j in others if labels[j] != labels[i]]
        if own_positive or (positive and negative):
            yield positive, negative


def weighted(distances, sign, shift=0.0, epsilon=0.0):
    powers = [math.exp(sign * d - shift) for d in distances]
    return sum(p * d for p, d in zip(powers, distances, strict=True)) / (sum(powers) + epsilon)


def mean(values):
    return sum(values) / max(1, len(values))


@pytest.mark.parametrize("seed", range(10))
def test_metric_losses_equal_plain_loops_on_any_layout(seed, device):
    torch.manual_seed(seed)
    features, labels = (1 + seed) * torch.randn(11, 5), torch.randint(1 + seed, (11,))
    pairs, own = list(anchors(features, labels)), anchors(features, labels, own_positive=True)
    margins = [weighted(p, 1) - weighted(n, -1) for p, n in pairs]
    agw = [weighted(p, 1, max(p), 1e-6) - weighted(n, -1, 0, 1e-6) for p, n in own]
    caj = [math.copysign(min(x * x, 88), x) for x in agw]
    expected = [mean([math.log1p(math.exp(x)) for x in values]) for values in (margins, agw, caj)]
    expected.append(mean([max(0, max(p) - min(n) + 0.7) for p, n in pairs]))
    losses = WRTLoss(), WRTLoss(form="agw"), WRTLoss(form="caj"), TripletLoss(margin=0.7)
    got = [loss(features.to(device), labels.to(device)).item() for loss in losses]
    assert got == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("loss", BY_LABEL)
def test_gradients_are_right_and_order_and_offset_do_not_matter(loss):
    features = torch.randn(7, 3, dtype=torch.float64, requires_grad=True)
    labels, order = torch.tensor([0, 1, 0, 2, 1, 0, 3]), torch.randperm(7)
    assert torch.autograd.gradcheck(lambda x: loss(x, labels), features)
    torch.testing.assert_close(loss(features[order] + 1e3, labels[order]), loss(features, labels))


@pytest.mark.parametrize(
    ("values", "dtype", "form", "expected"),
    [
        ([0, 1, 30, 31], torch.float32, "paper", pytest.approx(0, abs=1e-9)),
        ([0, 1, 30, 31], torch.float32, "agw", pytest.approx(1.124, abs=1e-3)),
        ([5, 5, 5, 5], torch.float32, "paper", pytest.approx(math.log(2))),
        ([0, 100, 0, 100], torch.float32, "paper", pytest.approx(100)),
        ([0, 100, 0, 100], torch.float32, "caj", pytest.approx(88)),
        ([300, 301, 303, 304], torch.float16, "paper", pytest.approx(0.1731, abs=1e-4)),
        ([300, 301, 303, 304], torch.float16, "agw", pytest.approx(0.1353, abs=1e-4)),
    ],
)
def test_inputs_that_broke_other_implementations(values, dtype, form, expected):
    features = torch.tensor(values, dtype=dtype)[:, None].requires_grad_()
    loss = wrt_loss(features, PAIRS, form=form)
    loss.backward()
    assert loss.item() == expected and features.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1, 2], [0, 1, 0, 2], [1, 0, 1, 0]])
def test_every_loss_is_finite_and_unaffected_by_autocast(dtype, labels, device):
    labels = torch.tensor(labels, device=device)
    features = (300 * torch.randn(len(labels), 64, device=device)).to(dtype)
    features[-1] = features[0]
    prototypes = torch.randn(3, 64, device=device)
    distilling = [
        lambda x, _: sfp_feature_loss(x, features),
        lambda x, y: sfp_prototype_loss(x, prototypes, y),
        lambda x, y: sfp_gated_loss(x, features, features[:, :3], y),
    ]
    for loss in METRICS + distilling:
        inputs = features.clone().requires_grad_()
        with torch.autocast(device.type, dtype):
            value = loss(inputs, labels)
        value.backward()
        assert value.isfinite() and inputs.grad.isfinite().all()
        assert value.equal(loss(features.float(), labels))


@pytest.mark.parametrize("seed", range(12))
def test_hetero_centre_loss_equals_a_plain_loop_on_any_layout(seed, device):
    torch.manual_seed(seed)
    features, labels = torch.randn(13, 4), 1000 * torch.randint(1 + seed, (13,))
    infrared, groups = torch.rand(13) < 0.4, {}
    for row, label, side in zip(features.tolist(), labels.tolist(), infrared.tolist(), strict=True):
        groups.setdefault((label, side), []).append(row)
    centres = {key: list(map(mean, zip(*rows, strict=True))) for key, rows in groups.items()}
    terms = []
    for (label, side), centre in centres.items():
        others = [math.dist(centre, other) for key, other in centres.items() if key[0] != label]
        if others and (label, not side) in centres:
            terms.append(max(0, math.dist(centre, centres[label, not side]) - min(others) + 0.3))
    got = HeteroCentreTripletLoss()(*(x.to(device) for x in (features, labels, infrared)))
    assert got.item() == pytest.approx(mean(terms), abs=1e-5)


def test_hetero_centre_gradients_are_right_and_order_offset_and_repeats_do_not_matter():
    features = torch.randn(9, 3, dtype=torch.float64, requires_grad=True)
    labels, infrared = torch.tensor([0, 1, 0, 2, 1, 0, 3, 2, 0]), torch.arange(9) < 4
    loss = partial(hetero_centre_triplet_loss, margin=2.0)
    assert torch.autograd.gradcheck(lambda x: loss(x, labels, infrared), features)
    rows = torch.cat([torch.randperm(9), torch.tensor([1, 1, 6])])  # Each is a centre by itself.
    moved = loss(features[rows] + 1e3, labels[rows], infrared[rows])
    torch.testing.assert_close(moved, loss(features, labels, infrared))
    assert moved > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("loss", [*METRICS, lambda x, y: sfp_prototype_loss(x, x, y)])
def test_labels_that_may_have_merged_are_refused_unread(loss, dtype):
    with pytest.raises(TypeError, match=f"^labels must.*{dtype}"):
        loss(torch.ones(4, 2, device="meta"), PAIRS.to("meta", dtype))


@pytest.mark.parametrize("loss", METRICS)
def test_large_identities_stay_apart_and_no_value_is_read(loss):
    features = torch.randn(4, 3)
    for labels in (PAIRS + 2**60, PAIRS.double() + 2**40):
        assert loss(features, labels).equal(loss(features, PAIRS))
    assert loss(features.to("meta"), PAIRS.to("meta")).shape == ()


def test_modules_show_their_settings():
    modules = WRTLoss(form="caj"), TripletLoss(margin=0.5), HeteroCentreTripletLoss()
    assert [module.extra_repr() for module in modules] == ["form='caj'", "margin=0.5", "margin=0.3"]


def test_sfp_terms_equal_plain_loops_and_spare_the_teacher():
    student, teacher, prototypes = (torch.randn(n, 5, requires_grad=True) for n in (4, 4, 3))
    distances = map(math.dist, student.tolist(), teacher.tolist())
    logits = [[(row @ prototype).item() for prototype in prototypes] for row in student]
    entropies = [math.log(sum(map(math.exp, z))) - z[y] for z, y in zip(logits, PAIRS, strict=True)]
    terms = sfp_feature_loss(student, teacher), sfp_prototype_loss(student, prototypes, PAIRS)
    assert [term.item() for term in terms] == pytest.approx([mean([*distances]), mean(entropies)])
    sum(terms).backward()
    assert student.grad.any() and teacher.grad is None and prototypes.grad is None


def cosine(a, b):
    return math.sumprod(a, b) / math.hypot(*a) / math.hypot(*b)


def test_the_gated_pull_equals_a_plain_loop_at_any_scale_and_spares_the_teacher():
    student, teacher, logits = (torch.randn(4, n, requires_grad=True) for n in (5, 5, 3))
    rows = zip(student.tolist(), teacher.tolist(), logits.tolist(), PAIRS, strict=True)
    terms = [math.exp(z[y]) / sum(map(math.exp, z)) * (1 - cosine(s, t)) for s, t, z, y in rows]
    loss = sfp_gated_loss(100 * student, teacher / 100, logits, PAIRS)
    assert loss.item() == pytest.approx(mean(terms))
    loss.backward()
    assert student.grad.any() and teacher.grad is None and logits.grad is None


@pytest.mark.parametrize("seed", range(10))
def test_contrastive_loss_equals_a_plain_loop_on_any_layout(seed, device):
    torch.manual_seed(seed)
    features, labels = (1 + seed) * torch.randn(11, 5), torch.randint(1 + seed, (11,))
    rows, terms = features.tolist(), []
    for i, row in enumerate(rows):
        powers = {j: math.exp(cosine(row, rows[j]) / 0.2) for j in range(11) if j != i}
        own = [power for j, power in powers.items() if labels[j] == labels[i]]
        if 0 < len(own) < len(powers):
            terms.append(mean([-math.log(power / sum(powers.values())) for power in own]))
    got = contrastive_loss(features.to(device), labels.to(device), temperature=0.2)
    assert got.item() == pytest.approx(mean(terms), abs=1e-4)


def test_contrastive_gradients_are_right_and_order_and_lengths_do_not_matter():
    features = torch.randn(7, 3, dtype=torch.float64, requires_grad=True)
    labels, order = torch.tensor([0, 1, 0, 2, 1, 0, 3]), torch.randperm(7)
    assert torch.autograd.gradcheck(lambda x: contrastive_loss(x, labels), features)
    moved = contrastive_loss(features[order] * (1 + 9 * torch.rand(7, 1)), labels[order])
    torch.testing.assert_close(moved, contrastive_loss(features, labels))


@pytest.mark.parametrize("seed", range(10))
def test_centre_separation_equals_a_plain_loop_on_any_layout(seed, device):
    torch.manual_seed(seed)
    features, labels, groups = torch.randn(11, 3), torch.randint(1 + seed, (11,)), {}
    for row, label in zip(features.tolist(), labels.tolist(), strict=True):
        groups.setdefault(label, []).append(row)
    centres = {key: list(map(mean, zip(*rows, strict=True))) for key, rows in groups.items()}
    spreads = [math.dist(row, centres[key]) for key, rows in groups.items() for row in rows]
    gaps = [max(0, 2 - math.dist(*pair)) for pair in combinations(centres.values(), 2)]
    got = centre_separation_loss(features.to(device), labels.to(device), margin=2)
    assert got.item() == pytest.approx(mean(spreads) + mean(gaps), abs=1e-5)


@pytest.mark.parametrize("loss", METRICS)
def test_metric_losses_compile_without_a_graph_break(loss):
    features = torch.randn(4, 3)
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(features, PAIRS), loss(features, PAIRS))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: wrt_loss(torch.ones(4), PAIRS), "features"),
        (lambda: wrt_loss(torch.ones(3, 2), PAIRS), "labels"),
        (lambda: wrt_loss(torch.ones(4, 2), [0, 0, 1, 1]), "labels"),
        (lambda: WRTLoss(form="other"), "form"),
        (lambda: contrastive_loss(torch.ones(4, 2), PAIRS, temperature=0), "temperature"),
        (lambda: centre_separation_loss(torch.ones(4, 2), PAIRS, margin=-1), "margin"),
        (
            lambda: sfp_gated_loss(torch.ones(4, 2), torch.ones(1, 2), torch.eye(4), PAIRS),
            "teacher",
        ),
        (lambda: TripletLoss(margin=-1), "margin"),
        (lambda: HeteroCentreTripletLoss(margin=math.nan), "margin"),
        (lambda: hetero_centre_triplet_loss(torch.ones(4, 2), PAIRS, PAIRS), "infrared"),
        (lambda: hetero_centre_triplet_loss(torch.ones(4, 2), PAIRS, PAIRS[:1] > 0), "infrared"),
        (lambda: sfp_feature_loss(torch.ones(4, 2), torch.ones(1, 2)), "teacher"),
        (lambda: sfp_prototype_loss(torch.ones(4, 2), torch.ones(2, 3), PAIRS), "prototypes"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        call()
