import re
import sys

import plain_loop
import pytest
import torch
from torch.utils.data import DataLoader

from tests.models.small import narrow_resnet
from vireid.data import IdentitySampler, ImageDataset, augment_batch, synthetic_dataset
from vireid.data.datasets.records import class_labels
from vireid.models import ScRL


def test_the_plain_loop_trains_and_scores(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plain_loop.py", "--epochs=2", "--steps=1"])
    plain_loop.main()
    assert re.search(r"(?s)Epoch 2: loss \d.*Rank-1.*mAP.*\ncosine ", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
@pytest.mark.parametrize("first_epoch", [0, 3])
def test_lightning_trains_scrl_on_each_epochs_own_batches(first_epoch, tmp_path):
    import lightning

    records, seen = synthetic_dataset(train_identities=6, test_identities=1).train, []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = ScRL(6, backbone=narrow_resnet())

        def training_step(self, batch):
            images, shapes, infrared, labels = augment_batch(batch)
            seen.append(labels.tolist())
            return sum(self.model.losses(self.model(images, infrared, shapes), labels).values())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    module, sampler = Module(), IdentitySampler(records, 3, 1, steps=2)
    before = {name: weight.clone() for name, weight in module.model.heads.named_parameters()}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=first_epoch + 2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=tmp_path,
    )
    trainer.fit_loop.epoch_progress.current.processed = first_epoch  # As after a resume.
    trainer.fit(module, DataLoader(ImageDataset(records, (64, 32)), batch_sampler=sampler))

    classes = class_labels(records)
    batches = sampler.epoch(first_epoch) + sampler.epoch(first_epoch + 1)
    assert seen == [[classes[records[index].identity] for index in batch] for batch in batches]
    for name, weight in module.model.heads.named_parameters():
        assert weight.isfinite().all() and weight.equal(before[name]) != weight.requires_grad, name
