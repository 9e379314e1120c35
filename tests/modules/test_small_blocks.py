import itertools

import pytest
import torch
from torch import nn

from vireid.modules import AFE, ISR, SFP, BNNeck, GeM, Stripe


@pytest.mark.parametrize("p", [1, 3, 4.5])
def test_gem_equals_a_plain_loop(p):
    maps = torch.randn(2, 3, 4, 2, dtype=torch.float64)
    pooled = GeM(p)(maps)
    for b, c in itertools.product(range(2), range(3)):
        powers = [max(x, 0) ** p for x in maps[b, c].flatten().tolist()]
        assert pooled[b, c].item() == pytest.approx(
            max(sum(powers) / 8, 1e-4 ** max(3, p)) ** (1 / p)
        )
    torch.testing.assert_close(GeM(p)(maps.flatten(2).mT), pooled)


@pytest.mark.parametrize("value", [-1.0, 0.0, 300.0])
def test_gem_is_finite_in_float16(value):
    maps = torch.full((1, 2, 3, 3), value, dtype=torch.float16, requires_grad=True)
    pooled = GeM()(maps)
    pooled.sum().backward()
    assert pooled[0, 0].item() == pytest.approx(max(value, 0), abs=1e-3)
    assert maps.grad.isfinite().all()


@pytest.mark.parametrize(("height", "count"), [(6, 3), (5, 2), (7, 4), (2, 3), (1, 2), (4, 1)])
def test_a_stripe_pools_each_row_that_it_overlaps(height, count):
    maps = torch.rand(2, 3, height, 2, dtype=torch.float64)
    for index in range(count):
        top, bottom = index * height / count, (index + 1) * height / count
        rows = [row for row in range(height) if row < bottom and row + 1 > top]
        pooled = Stripe(index, count)(maps)
        for b, c in itertools.product(range(2), range(3)):
            cubes = [x**3 for row in rows for x in maps[b, c, row].tolist()]
            assert pooled[b, c].item() == pytest.approx((sum(cubes) / len(cubes)) ** (1 / 3))


def test_stripes_of_tokens_are_those_of_their_map():
    maps = torch.rand(2, 3, 6, 2)
    torch.testing.assert_close(Stripe(1, 3)(maps.flatten(2).mT), Stripe(1, 3)(maps))
    with pytest.raises(ValueError, match="count must be at least 4"):
        Stripe(3, 3)


def test_bnneck_standardises_and_never_shifts():
    neck = BNNeck(6)
    output = neck(5 + 3 * torch.randn(64, 6))
    output.sum().backward()
    torch.testing.assert_close(output.std(0, correction=0), neck.weight, atol=1e-4, rtol=0)
    assert output.mean(0).abs().max() < 1e-5 and neck.bias.grad is None


def test_sfp_holds_a_trainable_copy():
    stage, features = nn.Conv2d(3, 4, 1).requires_grad_(False), torch.randn(2, 3, 2, 2)
    student, before = SFP(stage), stage(features)
    stage.weight.zero_()
    assert student(features).equal(before) and student(features).requires_grad


def test_sfp_refuses_to_run_the_original_of_a_patched_stage():
    stage = nn.Conv2d(3, 4, 1)
    plain = stage.forward
    stage.forward = lambda features: plain(features).tanh()
    with pytest.raises(ValueError, match="still use the original"):
        SFP(stage)(torch.ones(2, 3, 2, 2))


def test_a_hook_in_sfps_stage_sees_its_globals_as_they_are_now(monkeypatch):
    stage, features = nn.Conv2d(3, 4, 1), torch.ones(2, 3, 2, 2)
    stage.register_forward_hook(lambda _, __, maps: maps * globals()["GAIN"])
    student = SFP(stage)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert student(features).equal(stage(features))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: GeM(32), "p"),
        (lambda: GeM()(torch.ones(1, 2, 3, 3).numpy()), "features"),
        (lambda: BNNeck(0), "channels"),
        (lambda: BNNeck(4)(torch.ones(2, 5)), "input"),
        (lambda: SFP(len), "stage"),
        (lambda: AFE(4, stages=0), "stages"),
        (lambda: ISR(4, inner_channels=0), "inner_channels"),
    ],
)
def test_bad_arguments_are_named(make, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        make()


@pytest.mark.parametrize("block", [ISR(4, 6, softmax=True, inner_channels=2), AFE(4, 6, stages=3)])
def test_options_compile_without_a_graph_break(block):
    tokens = torch.randn(2, 5, 4), torch.randn(2, 5, 6)
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*tokens), block(*tokens))


def test_isr_on_a_mixed_batch_has_true_first_and_second_derivatives():
    torch.manual_seed(0)
    isr, infrared = ISR(2).double(), torch.tensor([True, False, True])
    for parameter in isr.parameters():
        nn.init.normal_(parameter)
    maps = [torch.randn(3, 2, 2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(lambda *both: isr(*both, infrared), maps)
    assert torch.autograd.gradgradcheck(lambda *both: isr(*both, infrared), maps)
