"""Apple's MPS and Windows, as far as stand-ins can show them."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from tests.workloads import RANKING
from vireid._utils import distributed
from vireid.data.augmentation.steps import per_channel
from vireid.features import FeatureSet
from vireid.search import Gallery

MPS = torch.device("mps")


class OnMPS(torch.Tensor):
    """It says that it is on Apple's GPU, and can be moved and cut but not computed with."""

    device = MPS

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        allowed = ("__get__", "__getitem__", "__len__", "detach", "contiguous", "is_complex")
        assert function.__name__ in (*allowed, "numel", "dim", "cat"), f"{function} ran on MPS"
        return super().__torch_function__(function, types, args, kwargs)


class PretendMPS(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (torch.Tensor.to, torch.Tensor.cpu):
            return function(*args, **kwargs or {})
        plain = torch.Tensor.as_subclass(args[0], torch.Tensor)
        if MPS not in args[1:]:
            return function(plain, *args[1:], **kwargs or {})
        moved = plain.to("cpu", *args[2:])
        assert moved.dtype != torch.float64 and not (kwargs or {}).get("non_blocking")
        return moved.as_subclass(OnMPS)


@pytest.mark.parametrize("name", RANKING)
def test_features_on_mps_are_ranked_on_the_cpu_and_come_back(name):
    expected = RANKING[name]("cpu")()
    with PretendMPS():
        found = RANKING[name](MPS)()
        if name != "choose_threshold":  # It gives plain numbers.
            parts = [found] if isinstance(found, torch.Tensor) else found
            assert {part.device for part in parts} == {MPS}
            found = found.cpu() if isinstance(found, torch.Tensor) else [p.cpu() for p in parts]
    torch.testing.assert_close(found, expected, check_dtype=False)


def test_a_gallery_on_mps_is_searched_on_the_cpu():
    with PretendMPS():
        gallery = Gallery(device=MPS)
        gallery.add(FeatureSet(torch.eye(3), modalities=["visible"] * 3))
        assert (
            gallery.search(FeatureSet(torch.eye(3)[2:], modalities=["visible"]), 1)[0][0].row == 2
        )


def test_a_temporary_is_copied_to_mps_before_it_is_freed():
    with PretendMPS():
        assert per_channel([1, 2, 3], torch.ones(1).to(MPS)).device == MPS


def test_tensors_on_mps_are_gathered_through_the_cpu(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "all_gather", lambda parts, own: [p.copy_(own) for p in parts])
    with PretendMPS():
        found = distributed.gather(torch.tensor([1, 2]).to(MPS))
        assert found.device == MPS and found.cpu().tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_there_is_no_nccl(has_nccl, backend, monkeypatch):
    chosen = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", chosen.append)
    monkeypatch.setattr("atexit.register", lambda _: None)
    distributed.join_world()
    assert chosen == [backend]


def test_a_torch_without_distributed_refuses_several_processes(monkeypatch):
    monkeypatch.setattr(dist, "is_available", lambda: False)
    assert distributed.join_world().size == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="WORLD_SIZE must be 1"):
        distributed.join_world()


def test_no_private_operator_is_used():
    private = re.compile(r"torch\.ops\b|\b(torch|F)(\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    sources = Path(distributed.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text("utf-8"))] == []
