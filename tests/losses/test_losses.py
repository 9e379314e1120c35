import math
from functools import partial

import pytest
import torch

from vireid.losses import (
    TripletLoss,
    WRTLoss,
    sfp_feature_loss,
    sfp_prototype_loss,
    triplet_loss,
    wrt_loss,
)

PAIRS = torch.tensor([0, 0, 1, 1])
METRICS = [wrt_loss, partial(wrt_loss, form="agw"), triplet_loss]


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
    expected = [mean([math.log1p(math.exp(x)) for x in values]) for values in (margins, agw)]
    expected.append(mean([max(0, max(p) - min(n) + 0.7) for p, n in pairs]))
    losses = WRTLoss(), WRTLoss(form="agw"), TripletLoss(margin=0.7)
    got = [loss(features.to(device), labels.to(device)).item() for loss in losses]
    assert got == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("loss", METRICS)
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
    ]
    for loss in METRICS + distilling:
        inputs = features.clone().requires_grad_()
        with torch.autocast(device.type, dtype):
            value = loss(inputs, labels)
        value.backward()
        assert value.isfinite() and inputs.grad.isfinite().all()
        assert value.equal(loss(features.float(), labels))


def test_sfp_terms_equal_plain_loops_and_spare_the_teacher():
    student, teacher, prototypes = (torch.randn(n, 5, requires_grad=True) for n in (4, 4, 3))
    distances = map(math.dist, student.tolist(), teacher.tolist())
    logits = [[(row @ prototype).item() for prototype in prototypes] for row in student]
    entropies = [math.log(sum(map(math.exp, z))) - z[y] for z, y in zip(logits, PAIRS, strict=True)]
    terms = sfp_feature_loss(student, teacher), sfp_prototype_loss(student, prototypes, PAIRS)
    assert [term.item() for term in terms] == pytest.approx([mean([*distances]), mean(entropies)])
    sum(terms).backward()
    assert student.grad.any() and teacher.grad is None and prototypes.grad is None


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
        (lambda: TripletLoss(margin=-1), "margin"),
        (lambda: sfp_feature_loss(torch.ones(4, 2), torch.ones(1, 2)), "teacher"),
        (lambda: sfp_prototype_loss(torch.ones(4, 2), torch.ones(2, 3), PAIRS), "prototypes"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        call()
