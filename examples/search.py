"""Enrol people from daytime pictures, save the gallery, and look up night-time pictures in it."""

import argparse

from vireid.data import READERS
from vireid.embedding import load_embedder
from vireid.metrics import choose_threshold
from vireid.search import Gallery

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run's folder")
parser.add_argument("data", help="the folder tree or CSV file that it trained on")
parser.add_argument("pictures", nargs="+", help="infrared pictures to look up")
parser.add_argument("--gallery", default="gallery.npz", help="where the gallery is saved")
parser.add_argument(
    "--false-accepts", type=float, default=0.1, help="the share of strangers let in"
)
flags = parser.parse_args()

embedder = load_embedder(flags.run)
people = embedder.embed_records(READERS["folder"](flags.data).test)
day, night = (people[people.modalities == side] for side in ("visible", "infrared"))

gallery = Gallery()
gallery.add(day)
gallery.save(flags.gallery)

point = choose_threshold(
    night.features,
    day.features,
    night.identities,
    day.identities,
    false_accept_rate=flags.false_accepts,
)
print(f"A threshold of {point.threshold:.3f} accepts {point.true_accept_rate:.0%} of known people")

queries = embedder.embed(flags.pictures, "infrared")
answers = Gallery.load(flags.gallery).search(queries, k=3, threshold=point.threshold)
for picture, matches in zip(flags.pictures, answers, strict=True):
    found = ", ".join(f"{match.identity} ({match.similarity:.3f})" for match in matches)
    print(f"{picture}: {found or 'no match'}")
