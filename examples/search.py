"""Enrol a folder's people from daytime pictures, and look up night-time pictures among them."""

import argparse
from pathlib import Path

from vireid.cli import add_model_flags, run_command
from vireid.data import read_dataset
from vireid.embedding import load_embedder
from vireid.search import Gallery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("run", help="a run's folder")
    add("data", type=Path, help="the people to enrol: a folder tree or a CSV file")
    add("pictures", nargs="+", help="pictures to look up, or folders of them")
    add("--modality", choices=["infrared", "visible"], default="infrared", help="of those pictures")
    add("--gallery", type=Path, default="gallery.npz", help="kept in step with the data")
    add("--false-accepts", type=float, default=0.1, help="the share of strangers let in")
    add_model_flags(parser)
    flags = parser.parse_args()

    how = {name: getattr(flags, name) for name in ("same_people", "value_range", "frames")}
    embedder = load_embedder(flags.run, flags.builder, **how)
    queries = embedder.embed(flags.pictures, flags.modality)
    records = read_dataset("folder", flags.data, test_fraction=1).test
    people = embedder.embed_records(records)

    # Whoever has left the data leaves the gallery. Those enrolled from elsewhere stay.
    gallery = Gallery.load(flags.gallery) if flags.gallery.exists() else Gallery()
    before = len(gallery)
    gallery.remove(paths=[flags.data, *(one.paths[0] for one in records)], missing_ok=True)
    gallery.sync(people[people.modalities == "visible"])
    gallery.save(flags.gallery)
    print(f"{flags.gallery} holds {len(gallery)} pictures, and held {before}")
    if others := set(gallery.to_feature_set().identities.tolist()) - {*people.identities, ""}:
        print(f"Not in {flags.data}, but enrolled from elsewhere: {', '.join(sorted(others))}")

    result = gallery.calibrate(people, flags.false_accepts).get(flags.modality)
    gallery.save(flags.gallery)
    if result and result.true_accept_rate is not None:
        print(f"The threshold accepts {result.true_accept_rate:.0%} of known people's pictures")
    answers = gallery.search(queries, 3, per="person")
    for picture, matches in zip(queries.paths, answers, strict=True):
        found = ", ".join(f"{match.identity} ({match.similarity:.3f})" for match in matches)
        print(f"{picture}: {found or 'no match'}")


if __name__ == "__main__":
    run_command(main)
