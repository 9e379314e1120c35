"""Train a small ScRL on generated figures in a plain loop, with torch's DataLoader and SGD."""

import argparse

import torch
from torch.utils.data import DataLoader
from torchvision.models.resnet import BasicBlock, ResNet

from vireid.data import IdentitySampler, ImageDataset, augment_batch, synthetic_dataset
from vireid.embedding import Embedder
from vireid.evaluation import score
from vireid.models import ScRL

SIZE = (64, 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--steps", type=int, default=30, help="in each epoch")
    parser.add_argument("--workers", type=int, default=0)
    flags = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = synthetic_dataset()
    sampler = IdentitySampler(dataset.train, identities=8, instances=2, steps=flags.steps)
    pictures = ImageDataset(dataset.train, SIZE)
    loader = DataLoader(pictures, batch_sampler=sampler, num_workers=flags.workers)

    classes = len({record.identity for record in dataset.train})
    model = ScRL(classes, backbone=ResNet(BasicBlock, [1, 1, 1, 1])).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.epochs * len(loader))

    for epoch in range(flags.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            images, shapes, infrared, labels = augment_batch(batch, device=device)
            terms = model.losses(model(images, infrared, shapes), labels)
            loss = torch.stack(list(terms.values())).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"Epoch {epoch + 1}: loss {loss.item():.2f}")

    print(score(Embedder(model, SIZE).embed_records(dataset.test)))


if __name__ == "__main__":  # Workers that are spawned import this file.
    main()
