"""Draw ranked lists, CMC curves, distance histograms, a t-SNE map and activation heat maps."""

import argparse
from pathlib import Path

import numpy as np
import torch

from vireid.cli import add_builder_flag
from vireid.data import load_image, normalize
from vireid.embedding import load_embedder
from vireid.evaluation import choose_protocol, score
from vireid.features import load_features
from vireid.plots import plot_activations, plot_cmc, plot_distances, plot_ranking, plot_tsne
from vireid.rerank import hhcr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run's folder")
parser.add_argument("features", help="the file that evaluate.py --features wrote")
parser.add_argument("--output", type=Path, default="pictures")
add_builder_flag(parser)
flags = parser.parse_args()
flags.output.mkdir(parents=True, exist_ok=True)

features = load_features(flags.features)
protocol = choose_protocol(features)
report = score(features, protocol, rerank=["hhcr", "hhcr_published"])
plot_cmc(report).savefig(flags.output / "cmc.png")
plot_tsne(features).savefig(flags.output / "tsne.png")

query, gallery = (features[rows] for rows in next(protocol.trials()))
distances = {
    "Cosine": 1 - query.features @ gallery.features.T,
    "HHCR": hhcr(query.features, gallery.features),
}
rule = protocol.rule if protocol.use_cameras else None
plot_ranking(query, gallery, distances, rule=rule).savefig(flags.output / "ranking.png")
plot_distances(distances, query.identities, gallery.identities).savefig(
    flags.output / "distances.png"
)

embedder = load_embedder(flags.run, flags.builder)
shown = features[:: max(1, len(features) // 8)][:8]
preparation = embedder.image_size, embedder.resample, embedder.value_range
pixels = np.stack([load_image(path, *preparation) for path in shown.paths])
images = normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2))
maps = embedder.model.maps(images, torch.from_numpy(shown.modalities == "infrared"))
plot_activations(pixels, maps).savefig(flags.output / "activations.png")
print(f"Five pictures are in {flags.output}")
