import pytest

from tests.models.small import narrow_resnet


@pytest.fixture
def narrow_backbones(monkeypatch):
    """Every backbone name gives a narrow ResNet, so that runs take moments and little disk."""
    monkeypatch.setattr("torchvision.models.get_model", lambda _: narrow_resnet())
