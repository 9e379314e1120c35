import io
import tarfile

import pytest
import torch
from torch import nn

from tests.models.small import as_if_trained, narrow_resnet
from vireid.models import Baseline
from vireid.models.weights import load_strictly, read_state, read_weights, state_in
from vireid.training import Run, RunSettings, Trainer, load_trained


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: prefixed("module.", state),
        lambda state: prefixed("_orig_mod.module.", state),
        lambda state: {"state_dict": prefixed("module._orig_mod.", state), "epoch": 3},
        lambda state: {"model": state, "best": torch.ones(())},
        lambda state: {"model": {"name": "resnet"}, "net": {"state_dict": state}},
        lambda state: {key.replace("layer1.", "layer1._orig_mod."): state[key] for key in state},
    ],
)
def test_ordinary_checkpoints_load(saved, tmp_path):
    state, network = as_if_trained(narrow_resnet()).state_dict(), narrow_resnet()
    torch.save(content := saved(state), file := tmp_path / "weights.pth")
    load_strictly(network, read_state(file), file)
    torch.testing.assert_close(network.state_dict(), state)
    assert list(read_weights(file)) == list(content)


def test_a_layers_own_name_is_kept():
    state = dict.fromkeys(["module.weight", "head.module.bias", "my_orig_mod.bias"], torch.ones(1))
    assert list(state_in(state)) == list(state)


def test_step_counters_may_be_missing():
    state, norm = as_if_trained(nn.BatchNorm1d(3)).state_dict(), nn.BatchNorm1d(3)
    del state["num_batches_tracked"]
    load_strictly(norm, state, "old.pth")
    assert norm.running_var.equal(state["running_var"]) and "num_batches_tracked" not in state


def test_a_transformer_is_not_given_positions_for_another_size(tmp_path):
    settings = RunSettings(["a", "b"], "baseline", "test_vit", image_size=(256, 128))
    Run.create(tmp_path, settings).save(Trainer(source := settings.build()), epoch=1)
    with pytest.raises(ValueError, match=r"image size \(256, 128\).*\(128, 256\)"):
        load_trained(Baseline(5, "test_vit", image_size=(128, 256)), tmp_path)
    torch.save(source.appearance.state_dict(), tall := tmp_path / "tall.pth")
    with pytest.raises(ValueError, match="position table is for another image size"):
        Baseline(5, "test_vit", tall, image_size=(384, 144))


def one_line(error, call, *arguments):
    with pytest.raises(error) as caught:
        call(*arguments)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
    return str(caught.value)


def test_a_misfit_gives_counts_and_the_first_keys():
    network = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(300)))
    message = one_line(ValueError, load_strictly, network, prefixed("x", network.state_dict()), "a")
    assert message == (
        "a does not fit this network. Missing: 0.weight, 1.weight, 2.weight and 297 more; "
        "Unexpected: x0.weight, x1.weight, x2.weight and 297 more"
    )
    wider = dict.fromkeys(network.state_dict(), torch.ones(2, 3))
    message = one_line(ValueError, load_strictly, network, wider, "a")
    assert "wrong shape: 0.weight is [2, 3], not [2, 2]" in message
    assert "Missing" not in message and "Unexpected" not in message


def test_a_file_without_tensors_is_named(tmp_path):
    torch.save({"teacher": {"bias": torch.ones(1)}}, file := tmp_path / "dino.pth")
    with pytest.raises(ValueError, match=r"dino\.pth: expected tensors.*got teacher"):
        read_state(file)


def test_the_old_tar_format_is_refused_with_the_name_of_a_usable_file(tmp_path):
    with tarfile.open(file := tmp_path / "renamed.pth", "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    message = one_line(ValueError, read_state, file)
    assert "resnet50-0676ba61.pth" in message and "timm/resnet50.tv_in1k" in message


def test_a_failed_download_gives_one_line(monkeypatch):
    def fail(*_):
        raise ConnectionError("no\nroute" * 999)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    assert one_line(FileNotFoundError, read_state, "some/name").startswith("some/name is not a")
