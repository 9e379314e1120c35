import doctest
import importlib
import os
from pathlib import Path

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime sends it by default.
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers, and what they start, share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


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
        _keep_public_names(request.node.dtest)


def _keep_public_names(example):
    """A docstring's example may assume its package's public names, and nothing else."""
    if example.name.startswith("vireid."):
        package = importlib.import_module(".".join(example.name.split(".")[:2]))
        name = example.name.split(".")[-1]
        own = {name: example.globs[name]} if name in example.globs else {}
        example.globs.clear()
        example.globs.update(
            {name: getattr(package, name) for name in getattr(package, "__all__", ())} | own
        )
