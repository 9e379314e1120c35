"""Train a small ScRL on generated figures, score it with and without HHCR, and draw the results."""

import argparse

import torch
from torchvision.models.resnet import BasicBlock, ResNet
from tqdm import tqdm

from vireid.data import IdentitySampler, Loader, augment, synthetic_dataset
from vireid.embedding import Embedder
from vireid.evaluation import score
from vireid.models import ScRL
from vireid.plots import plot_ranking
from vireid.rerank import hhcr
from vireid.training import Trainer

SIZE = (64, 32)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--picture", default="quickstart.png", help="where the ranked lists go")
flags = parser.parse_args()

torch.manual_seed(0)
dataset = synthetic_dataset()
classes = len({record.identity for record in dataset.train})
model = ScRL(classes, backbone=ResNet(BasicBlock, [1, 1, 1, 1]))

trainer = Trainer(model, rate=1e-3, classifier_rate=2e-3)
batches = IdentitySampler(dataset.train, identities=8, instances=2, steps=flags.steps).epoch(0)
loader = Loader(dataset.train, SIZE, shapes=True, device=trainer.device)
for step, batch in enumerate(tqdm(loader.batches(batches), "Training", len(batches))):
    trainer.scale_rates(min((step + 1) / 20, 1, 3 * (1 - step / len(batches))))
    images, shapes = augment(batch.images, batch.shapes)
    trainer.step(images, batch.infrared, batch.labels, shapes)
trainer.summary()  # Raises if training diverged or collapsed.

features = Embedder(model, SIZE).embed_records(dataset.test)
people = len(set(features.identities))
print(f"{people} generated people whom it has not seen; chance Rank-1 is {100 / people:.1f}")
print(score(features, rerank=["hhcr", "hhcr_published"]))

query, gallery = (features[features.modalities == side] for side in ("infrared", "visible"))
distances = {
    "Cosine": 1 - query.features @ gallery.features.T,
    "HHCR": hhcr(query.features, gallery.features),
}
plot_ranking(query, gallery, distances, k=8).savefig(flags.picture)
print(f"Ranked lists are in {flags.picture}")
