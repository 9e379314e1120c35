"""Add ISR, SFP and AFE to a small ConvNeXt or vision transformer, and train it."""

import argparse

import torch
from torchvision.models.convnext import CNBlockConfig, ConvNeXt
from tqdm import tqdm

from vireid.data import IdentitySampler, Loader, augment, synthetic_dataset
from vireid.embedding import Embedder
from vireid.evaluation import score
from vireid.models import ShapeGuided
from vireid.training import Trainer

SIZE = (64, 32)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backbone", choices=["convnext", "vit"])
parser.add_argument("--steps", type=int, default=600)
flags = parser.parse_args()

torch.manual_seed(0)
if flags.backbone == "convnext":
    stages = [CNBlockConfig(32, 64, 1), CNBlockConfig(64, 128, 1), CNBlockConfig(128, None, 2)]
    network = ConvNeXt(stages, layer_scale=1.0)
    early, last = ["features.1", "features.3"], "features.5"
else:
    import timm

    sizes = {"img_size": SIZE, "patch_size": 8, "embed_dim": 96, "depth": 3}
    network = timm.create_model("vit_tiny_patch16_224", **sizes)
    early, last = ["blocks.0", "blocks.1"], "blocks.2"

dataset = synthetic_dataset()
classes = len({record.identity for record in dataset.train})
example = torch.randn(2, 3, *SIZE)
model = ShapeGuided(network.eval(), classes, isr_after=early, last_stage=last, example=example)
print("Output unchanged:", model.network_output(example).equal(network(example)))


def mean_ap() -> float:
    return 100 * score(Embedder(model, SIZE).embed_records(dataset.test)).plain.mean_ap


before = mean_ap()
trainer = Trainer(model, rate=1e-3, classifier_rate=1e-2)
batches = IdentitySampler(dataset.train, instances=2, steps=flags.steps).epoch(0)
loader = Loader(dataset.train, SIZE, shapes=True, device=trainer.device)
for step, batch in enumerate(tqdm(loader.batches(batches), "Training", len(batches))):
    trainer.scale_rates(min((step + 1) / 20, 1, 3 * (1 - step / len(batches))))
    images, shapes = augment(batch.images, batch.shapes)
    trainer.step(images, batch.infrared, batch.labels, shapes)
trainer.summary()  # Raises if training diverged or collapsed.
print(f"mAP on unseen generated people: {before:.1f} before training, {mean_ap():.1f} after")
