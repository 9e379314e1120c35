"""The rates, the warm-up and the form of ScRL that each kind of backbone gets by default."""

import pytest
import torch
import train

from tests.examples.test_train import flags_for
from tests.models.small import batch, narrow_resnet
from vireid.embedding import load_embedder
from vireid.evaluation import summarize
from vireid.export import export_safetensors
from vireid.models import ScRL
from vireid.training import Trainer

TRANSFORMER = ["--backbone=test_vit", "--image-size", "64", "32"]


@pytest.fixture
def rates(monkeypatch):
    seen, step = [], Trainer.step

    def noting(trainer, *batch):
        seen.append([group["lr"] for group in trainer.optimizer.param_groups])
        step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", noting)
    return seen


def test_a_transformer_gets_low_rates_and_a_warm_up_by_steps(tmp_path, rates):
    train.main([*flags_for(tmp_path), *TRANSFORMER, f"--output={tmp_path}/run"])
    train.main([f"--output={tmp_path}/run", "--resume", "--epochs=2"])
    assert rates == [pytest.approx([5e-5 * f, 3e-3 * f]) for f in (0.5, 1, 1, 1)]


def test_a_given_rate_is_kept(tmp_path, rates):
    train.main([*flags_for(tmp_path), *TRANSFORMER, "--rate=1e-3", f"--output={tmp_path}/run"])
    assert rates[1] == pytest.approx([1e-3, 2e-3])


def test_a_resnet_trains_as_published(tmp_path, rates, narrow_backbones):
    train.main([*flags_for(tmp_path), f"--output={tmp_path}/run"])
    assert rates == [pytest.approx([3.5e-4, 7e-4])] * 2


def test_the_trainers_own_defaults_follow_the_backbone():
    backbones = "test_vit", "test_convnext", "test_efficientnet", narrow_resnet()
    trainers = [Trainer(ScRL(2, one, image_size=(64, 32))) for one in backbones]
    found = [[group["lr"] for group in one.optimizer.param_groups] for one in trainers]
    assert found == [[5e-5, 3e-3], [2e-4, 3e-3], [3.5e-4, 7e-4], [3.5e-4, 7e-4]]
    assert [one.model.published for one in trainers] == [False, False, False, True]


def test_a_timm_network_with_batch_norm_warms_up_by_steps(tmp_path, rates):
    backbone = ["--backbone=test_efficientnet", "--image-size", "64", "32"]
    train.main([*flags_for(tmp_path), *backbone, f"--output={tmp_path}/run"])
    assert rates == [pytest.approx([3.5e-4 * f, 7e-4 * f]) for f in (0.5, 1)]


@pytest.fixture
def terms(monkeypatch):
    seen, summary = [], Trainer.summary
    monkeypatch.setattr(Trainer, "summary", lambda one: seen.append(summary(one)) or seen[-1])
    return seen


@pytest.mark.parametrize(
    ("flags", "term", "form"),
    [
        (TRANSFORMER, "sfp_gated", "gated"),
        ([*TRANSFORMER, "--form=published"], "sfp_feature", None),
        ([], "sfp_feature", None),
        (["--form=gated"], "sfp_gated", "gated"),
    ],
)
def test_a_run_keeps_its_form_and_its_report_names_ours(
    flags, term, form, tmp_path, terms, narrow_backbones
):
    train.main([*flags_for(tmp_path), *flags, f"--output={tmp_path}/run"])
    report = train.main([*flags, f"--output={tmp_path}/run", "--resume", "--epochs=2"])
    assert [set(one) & {"sfp_gated", "sfp_feature"} for one in terms] == [{term}] * 2
    assert report.settings.get("scrl_form") == form


def test_a_run_from_before_there_were_two_forms_resumes_as_published(tmp_path, terms):
    train.main([*flags_for(tmp_path), *TRANSFORMER, f"--output={tmp_path}"])
    state = torch.load(tmp_path / "checkpoint.pt")
    del state["published"]
    torch.save(state, tmp_path / "checkpoint.pt")
    train.main([f"--output={tmp_path}", "--resume", "--epochs=2"])
    assert "sfp_feature" in terms[1]


def test_the_two_forms_are_not_averaged_and_only_scrl_has_them(tmp_path, narrow_backbones):
    flags = flags_for(tmp_path)
    forms = "published", "gated"
    reports = [train.main([*flags, f"--form={x}", f"--output={tmp_path}/{x}"]) for x in forms]
    with pytest.raises(ValueError, match="one method, got form"):
        summarize(reports)
    with pytest.raises(ValueError, match="--form is for ScRL"):
        train.main([*flags, "--model=cri", "--form=gated", f"--output={tmp_path}/cri"])


def test_the_gated_pull_reaches_the_student_and_not_the_teacher():
    model, (images, infrared, shapes, labels) = ScRL(3, narrow_resnet(), published=False), batch()
    model.losses(model(images, infrared, shapes), labels)["sfp_gated"].backward()
    moved = {name.split(".")[0] for name, one in model.named_parameters() if one.grad is not None}
    assert moved == {"appearance", "sfp", "heads"}
    assert all(one.grad is None for one in model.heads["shape"].parameters())


@pytest.mark.parametrize("backbone", [[], TRANSFORMER])
def test_our_recipe_needs_no_maps_and_its_average_is_exported(backbone, tmp_path, narrow_backbones):
    flags = flags_for(tmp_path)
    del flags[(at := flags.index("--shapes")) : at + 2]
    train.main([*flags, *backbone, "--model=striped", f"--output={tmp_path}/run"])
    assert "average" in torch.load(tmp_path / "run/checkpoint.pt")
    export_safetensors(embedder := load_embedder(tmp_path / "run"), tmp_path / "export")
    assert load_embedder(tmp_path / "export").fingerprint == embedder.fingerprint
    assert embedder.model.parts == ("stripe1", "stripe2")


def test_fine_tuning_keeps_the_form_and_a_default_run_resumes_by_its_name(
    tmp_path, terms, narrow_backbones
):
    flags = flags_for(tmp_path)
    train.main([*flags, "--form=gated", f"--output={tmp_path}/a"])
    train.main([*flags, f"--weights={tmp_path}/a", f"--output={tmp_path}/b"])
    train.main([*flags, f"--output={tmp_path}/c"])
    train.main([f"--output={tmp_path}/c", "--resume", "--epochs=2", "--form=published"])
    assert ["sfp_gated" in one for one in terms] == [True, True, False, False]
