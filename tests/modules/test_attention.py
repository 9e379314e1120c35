import copy
import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from vireid.modules import AFE, ISR, CrossAttention


def awake(block):
    """Move BN away from its zero start, where every block is the identity."""
    for norm in block.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return block


def attend_by_loops(block, query, context, residual):
    """The equation, one pair of positions at a time, through the block's own torch layers."""
    q, k, v = (x.flatten(2) for x in (block.query(query), block.key(context), block.value(context)))
    images = []
    for b in range(len(q)):
        columns = []
        for i in range(q.shape[2]):
            scores = torch.stack([q[b, :, i] @ k[b, :, j] for j in range(k.shape[2])])
            if block.softmax:
                weights = (scores / math.sqrt(q.shape[1])).softmax(0)
            else:
                weights = scores / len(scores)
            columns.append(sum(weight * v[b, :, j] for j, weight in enumerate(weights)))
        images.append(torch.stack(columns, dim=1).unflatten(1, query.shape[2:]))
    return residual + block.norm(block.project(torch.stack(images)))


def maps(*channels, size=(3, 2), batch=4):
    return [torch.randn(batch, c, *size, dtype=torch.float64, requires_grad=True) for c in channels]


@pytest.mark.parametrize(
    ("width", "softmax", "training"), list(itertools.product((1, 3), (False, True), (False, True)))
)
def test_values_gradients_and_statistics_equal_the_equation(width, softmax, training):
    block = awake(CrossAttention(5, 7, 4, inner_channels=width, softmax=softmax))
    oracle = copy.deepcopy(block.double().train(training))
    query, residual = maps(5, 4)
    inputs = (query, *maps(7, size=(2, 2)), residual)
    got, expected = block(*inputs), attend_by_loops(oracle, *inputs)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(block.state_dict(), oracle.state_dict())
    probe = torch.randn_like(got)
    torch.testing.assert_close(
        torch.autograd.grad(got, [*inputs, *block.parameters()], probe),
        torch.autograd.grad(expected, [*inputs, *oracle.parameters()], probe),
    )


@pytest.mark.parametrize("appearance_channels", [6, 9])
def test_isr_restores_infrared_images_as_if_they_were_alone(appearance_channels):
    isr = awake(ISR(6, appearance_channels)).double()
    oracle = copy.deepcopy(isr)
    shape, appearance = maps(6, appearance_channels)
    infrared = torch.tensor([True, False, True, True])
    restored = isr(shape, appearance, infrared)
    s, a = shape[infrared], appearance[infrared]
    expected = attend_by_loops(oracle.attention, s + oracle.align(a), a, s)
    torch.testing.assert_close(restored[infrared], expected)
    assert restored[1].equal(shape[1])
    torch.testing.assert_close(isr.state_dict(), oracle.state_dict())


def test_a_batch_without_infrared_images_changes_nothing():
    isr = awake(ISR(6)).double()
    before, (shape, appearance) = copy.deepcopy(isr.state_dict()), maps(6, 6)
    assert isr(shape, appearance, torch.zeros(4, dtype=torch.bool)).equal(shape)
    torch.testing.assert_close(isr.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_afe_equals_its_equations(stages):
    afe, (shape, appearance) = awake(AFE(4, 6, stages=stages)).double(), maps(4, 6)
    fused = shape if stages == 1 else attend_by_loops(afe.fuse, shape, appearance, shape)
    enhanced = attend_by_loops(afe.enhance[0], fused, appearance, appearance)
    if stages == 3:
        enhanced = attend_by_loops(afe.enhance[1], enhanced, appearance, appearance)
    torch.testing.assert_close(tuple(afe(shape, appearance)), (enhanced, fused))


@pytest.mark.parametrize("training", [False, True])
def test_new_blocks_are_the_identity(training):
    shape, appearance = torch.randn(2, 2, 8, 4, 3)
    assert ISR(8).train(training)(shape, appearance).equal(shape)
    enhanced, fused = AFE(8).train(training)(shape, appearance)
    assert enhanced.equal(appearance) and fused.equal(shape)


def test_tokens_give_the_same_result_as_maps():
    shape, appearance = maps(4, 6)
    tokens = [x.flatten(2).mT for x in (shape, appearance)]
    isr, afe = awake(ISR(4, 6)).double(), awake(AFE(4, 6)).double()
    torch.testing.assert_close(isr(*tokens), isr(shape, appearance).flatten(2).mT)
    torch.testing.assert_close(afe(*tokens).enhanced, afe(shape, appearance)[0].flatten(2).mT)


def test_parameter_counts_are_the_papers_and_the_width_is_honoured():
    def count(*blocks):
        return sum(parameter.numel() for block in blocks for parameter in block.parameters())

    assert (count(ISR(256), ISR(512)), count(AFE(2048))) == (5382, 28678)
    for block in (ISR(8, inner_channels=32), AFE(8, inner_channels=32)):
        attentions = [module for module in block.modules() if isinstance(module, CrossAttention)]
        assert {attention.key.out_channels for attention in attentions} == {32}


def test_work_is_linear_in_the_number_of_positions():
    def flops(height):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            ISR(256)(*torch.empty(2, 2, 256, height, 36))
        return counter.get_total_flops()

    assert flops(960) == pytest.approx(10 * flops(96), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_activations_survive_autocast(dtype, device):
    isr = awake(ISR(8)).to(device)
    shape, appearance = 200 * torch.rand(2, 4, 8, 24, 9, device=device)
    with torch.autocast(device.type, dtype):
        restored = isr(shape, appearance)
    restored.mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in isr.parameters())
    assert (restored - isr(shape, appearance)).abs().mean() < 0.05
    with torch.autocast(device.type, dtype):
        assert AFE(8).to(device).eval()(shape, appearance).enhanced.equal(appearance)


def test_a_blank_shape_map_gives_a_finite_result():
    assert awake(ISR(8))(torch.zeros(2, 8, 4, 3), torch.zeros(2, 8, 4, 3)).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 7, 4, 3), torch.ones(2, 8, 4, 3)), ValueError, r"shape_map .*\(2, 7, 4, 3"),
        ((torch.ones(2, 8, 4, 3), torch.ones(2, 8, 2, 3)), ValueError, "same batch size and pos"),
        ((*torch.ones(2, 2, 8, 4, 3), torch.tensor([1, 2])), TypeError, "infrared must be a bool"),
        ((*torch.ones(2, 2, 8, 4, 3), torch.tensor([True])), ValueError, r"infrared .*\(2,\)"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ISR(8)(*arguments)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, partial(nn.GroupNorm, 2), nn.InstanceNorm2d])
def test_the_norm_layer_can_be_replaced(norm, training):
    isr, (shape, appearance) = ISR(6, norm_layer=norm).double().train(training), maps(6, 6)
    infrared = torch.tensor([True, False, True, True])
    assert isr(shape, appearance, infrared).equal(shape)
    for parameter in isr.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    s, a = shape[infrared], appearance[infrared]
    expected = attend_by_loops(copy.deepcopy(isr.attention), s + a, a, s)
    restored = isr(shape, appearance, infrared)
    torch.testing.assert_close((restored[infrared], restored[1]), (expected, shape[1]))
