import copy

import torch
from paper_style import paper_style

from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.models import ScRL


def test_the_paper_style_network_is_the_same_network():
    model, (images, infrared, shapes, labels) = as_if_trained(ScRL(3, narrow_resnet())), batch()
    results = []
    for network in (paper_style(copy.deepcopy(model.double())), model):
        terms = network.losses(network(images.double(), infrared, shapes.double()), labels)
        sum(terms.values()).backward()
        results.append((terms, network.state_dict(), [p.grad for p in network.parameters()]))
    torch.testing.assert_close(*results)
