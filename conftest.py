import doctest
import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def reference_data():
    """Reference inputs that cannot be redistributed; see docs/contributing.rst."""
    folder = os.environ.get("VIREID_REFERENCE_DATA")
    if not folder:
        pytest.skip("VIREID_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(autouse=True)
def seeded_and_in_scratch_folder(request, tmp_path, monkeypatch):
    torch.manual_seed(0)
    if isinstance(getattr(request.node, "dtest", None), doctest.DocTest):
        monkeypatch.chdir(tmp_path)
