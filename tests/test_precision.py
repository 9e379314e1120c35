"""A caller's leave to round float32 changes no result, and reads the same afterwards."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import pytest
import torch
from torch import backends
from torch.utils._python_dispatch import TorchDispatchMode

from tests.workloads import RANKING
from vireid._utils.precision import dot, full_float32

SWITCHES = ("", "cudnn", "cudnn.conv", "cuda.matmul", "mkldnn.matmul", "mkldnn.conv")


def switch(path):
    return reduce(getattr, filter(None, path.split(".")), backends)


def allow(path, value):
    switch(path).fp32_precision = value


LEAVES = {
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "allow_tf32": partial(setattr, backends.cuda.matmul, "allow_tf32", True),
    "cuda": partial(allow, "cuda.matmul", "tf32"),
    "cpu": partial(allow, "mkldnn.matmul", "bf16"),
    "everything": partial(allow, "", "tf32"),
    "none": lambda: None,
}


def settings():
    found = [switch(path).fp32_precision for path in SWITCHES]
    for read in (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ):
        try:
            found.append(read())
        except RuntimeError:  # torch refuses where its two APIs disagree.
            found.append("refused")
    return found


def rounds(*paths):
    paths = paths or ("cuda.matmul", "mkldnn.matmul")
    return any(switch(path).fp32_precision in ("tf32", "bf16") for path in paths)


@pytest.fixture(autouse=True)
def default_settings():
    yield
    torch.set_float32_matmul_precision("highest")
    for path in ("", "cuda.matmul", "mkldnn.matmul"):
        allow(path, "none")


class Products(TorchDispatchMode):
    """Most CPUs ignore the leave, so look at what each product was allowed."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(word in operator.__name__ for word in ("mm", "mv", "cholesky", "solve", "_qr")):
            self.seen.add((args[0].dtype, rounds()))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", [name for name in RANKING if name != "evaluate"])
def test_ranking_keeps_its_products_and_results(name, device):
    expected = RANKING[name](device)()
    torch.set_float32_matmul_precision("medium")
    with Products() as products:
        found = RANKING[name](device)()
    assert products.seen == {(torch.float32, False)}
    # A GPU adds repeated entries in any order.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * (device.type == "cuda"))


@pytest.mark.parametrize("leave", LEAVES.values(), ids=LEAVES)
@pytest.mark.parametrize(("kind", "layers"), [("cpu", "mkldnn.conv"), ("cuda", "cudnn.conv")])
def test_settings_read_the_same_after_an_error(leave, kind, layers):
    leave()
    before = settings()
    with pytest.raises(RuntimeError, match="shapes"), full_float32(torch.device(kind)):
        assert not rounds() and not rounds(layers)
        dot(torch.ones(2, 3), torch.ones(2, 4))
    assert settings() == before


def test_a_switch_that_followed_its_parent_still_does():
    allow("", "tf32")
    with full_float32(torch.device("cpu")):
        pass
    allow("", "ieee")
    assert not rounds() and not rounds("mkldnn.conv")


def test_the_last_thread_to_finish_restores_the_settings():
    torch.set_float32_matmul_precision("high")
    before, entered, first_left = settings(), threading.Event(), threading.Event()

    def second():
        with full_float32():
            entered.set()
            first_left.wait(10)
            return rounds(), settings()

    with ThreadPoolExecutor(1) as pool:
        with full_float32():
            future = pool.submit(second)
            entered.wait(10)
        first_left.set()
        rounded, meanwhile = future.result()
    assert not rounded and "refused" not in meanwhile and settings() == before


def test_a_convolution_switch_that_was_set_stays_set():
    backends.cudnn.allow_tf32 = True  # As torch.export leaves it.
    before = settings()
    allow("", "tf32")
    with full_float32(torch.device("cuda")):
        pass
    allow("", "none")
    assert settings() == before


@pytest.mark.filterwarnings("ignore:TF32")
def test_a_network_may_use_cudnns_own_flags():
    before = settings()
    with full_float32(torch.device("cuda")):
        with backends.cudnn.flags(enabled=False):
            pass
        assert not rounds("cudnn.conv")
    assert settings() == before
