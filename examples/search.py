"""Enrol people from daytime pictures, save the gallery, and look up night-time pictures in it."""

import argparse
from pathlib import Path

from vireid.cli import add_builder_flag
from vireid.data import READERS, Record
from vireid.embedding import load_embedder
from vireid.features import FeatureSet
from vireid.metrics import choose_threshold
from vireid.search import Gallery

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run's folder")
parser.add_argument("data", help="the folder tree or CSV file that it trained on")
parser.add_argument("pictures", nargs="+", help="infrared pictures to look up")
parser.add_argument("--gallery", default="gallery.npz", help="made unless it exists")
parser.add_argument(
    "--false-accepts", type=float, default=0.1, help="the share of strangers let in"
)
add_builder_flag(parser)
flags = parser.parse_args()

embedder = load_embedder(flags.run, flags.builder)
queries = embedder.embed(flags.pictures, "infrared")
dataset = READERS["folder"](flags.data)


def embed(records: list[Record], modality: str) -> FeatureSet:
    chosen = [record for record in records if record.modality == modality]
    paths, names = [r.paths[0] for r in chosen], [r.identity for r in chosen]
    return embedder.embed(paths, modality, identities=names)


everyone = dataset.records
if not Path(flags.gallery).exists():
    gallery = Gallery()
    gallery.add(embed(everyone, "visible"))
    gallery.save(flags.gallery)
gallery = Gallery.load(flags.gallery)

# People whom the model trained on would make the threshold look better than it is.
night = embed(everyone, "infrared")
night = night[~night.trained]
day = gallery.to_feature_set()
point = choose_threshold(
    night.features,
    day.features,
    night.identities,
    day.identities,
    false_accept_rate=flags.false_accepts,
)
print(f"A threshold of {point.threshold:.3f} accepts {point.true_accept_rate:.0%} of known people")

answers = gallery.search(queries, k=3, threshold=point.threshold)
for picture, matches in zip(flags.pictures, answers, strict=True):
    found = ", ".join(f"{match.identity} ({match.similarity:.3f})" for match in matches)
    print(f"{picture}: {found or 'no match'}")
