"""The commands that work through a folder of pictures."""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from typing import Any

from vireid import cli
from vireid._utils.benchmarks import MODALITIES

MODEL = "a run's folder, exported weights, or an AGW checkpoint"


def embed(parser: ArgumentParser, arguments: Any) -> None:
    """Write the features of a folder's pictures."""
    add = parser.add_argument
    add("model", help=MODEL)
    add("folder", help="a folder tree or a CSV file; with --modality, any folder of pictures")
    add("--output", required=True, metavar="FILE", help="the feature file (.npz)")
    add("--modality", choices=MODALITIES, help="that of all the pictures, which then have no names")
    add("--flip", action="store_true", default=None, help="average with the mirrored image")
    cli.add_model_flags(parser)
    flags = parser.parse_args(arguments)
    from vireid.data import read_dataset
    from vireid.scoring import check_replaceable

    check_replaceable(flags.output)
    embedder = cli.embedder_of(flags.model, flags)
    if flags.modality:
        found = replace(embedder.embed(flags.folder, flags.modality), dataset="folder")
    else:
        found = embedder.embed_records(read_dataset("folder", flags.folder, test_fraction=1).test)
    if not len(found):
        raise ValueError(f"expected pictures under {flags.folder}, found none")
    found.save(flags.output)
    print(f"Wrote {len(found):,} features to {flags.output}")


def search(parser: ArgumentParser, arguments: Any) -> None:
    """Look pictures up among the visible pictures of known people."""
    add = parser.add_argument
    add("model", help=MODEL)
    add("people", type=Path, help="a folder tree or a CSV file, or a gallery or features (.npz)")
    add("pictures", nargs="+", help="pictures to look up, or folders of them")
    add("--modality", choices=MODALITIES, default="infrared", help="theirs (default: infrared)")
    add("--top", type=int, default=3, metavar="N", help="people for each picture (default: 3)")
    add("--false-accepts", type=float, metavar="SHARE", help="of strangers (default: all match)")
    add("--gallery", type=Path, metavar="FILE", help="keep this gallery in step with the people")
    cli.add_model_flags(parser)
    flags = parser.parse_args(arguments)
    from vireid.data import read_dataset
    from vireid.search import Gallery

    embedder, calibrates = cli.embedder_of(flags.model, flags), flags.false_accepts is not None
    if flags.gallery and not calibrates:
        raise ValueError("--gallery needs --false-accepts; to only search it, give it as PEOPLE")
    queries = embedder.embed(flags.pictures, flags.modality)
    if flags.people.suffix.lower() == ".npz":
        if calibrates:
            raise ValueError("--gallery and --false-accepts need the people's folder or CSV file")
        gallery = Gallery.load(flags.people)
    else:
        records = read_dataset("folder", flags.people, test_fraction=1).test
        wanted = [one for one in records if calibrates or one.modality == "visible"]
        people = embedder.embed_records(wanted)
        is_stored = flags.gallery and flags.gallery.exists()
        gallery = Gallery.load(flags.gallery) if is_stored else Gallery()
        # Whoever has left the folder leaves the gallery. Those enrolled from elsewhere stay.
        gallery.remove(paths=[flags.people, *(one.paths[0] for one in records)], missing_ok=True)
        gallery.sync(people[people.modalities == "visible"])
        if others := set(gallery.to_feature_set().identities) - {*people.identities, ""}:
            print(f"Not in {flags.people}, but enrolled from elsewhere:", ", ".join(sorted(others)))
        try:
            if calibrates:
                result = gallery.calibrate(people, flags.false_accepts).get(flags.modality)
                if result and (rate := result.true_accept_rate) is not None:
                    print(f"The threshold accepts {rate:.0%} of known people's pictures")
                is_stored = bool(flags.gallery)
        finally:  # A removal holds even if too few people are left to calibrate.
            if is_stored:
                gallery.save(flags.gallery)
    for row, matches in enumerate(gallery.search(queries, flags.top, per="person")):
        found = ", ".join(f"{m.identity or m.path} ({m.similarity:.3f})" for m in matches)
        print(f"{queries.paths[row]}: {found or 'no match'}")


def shapes(parser: ArgumentParser, arguments: Any) -> None:
    """Make a shape map for every image under a folder, or carry on doing so."""
    add = parser.add_argument
    add("root", type=Path, help="the images")
    add("output", type=Path, help="where the maps go, under the images' relative names")
    add("--model", help="a Python file that defines build_model() (default: SAM 2.1 tiny)")
    add("--weights", help="with --model: its state dictionary")
    add("--classes", type=int, nargs="+", help="with --model: the body's classes (default: not 0)")
    add("--size", type=int, nargs=2, metavar=("H", "W"), help="with --model: its input (384 192)")
    add("--value-range", **cli.VALUE_RANGE)
    flags = parser.parse_args(arguments)
    from vireid.data import make_shapes

    flags.model = flags.model and cli.function_in("build_model", flags.model)()
    maps, faults, unsure = make_shapes(**vars(flags))
    total = len(maps) + len(faults)
    print(f"{len(maps)} of {total} maps are in {flags.output}; look at contact_sheet.png")
    if unsure:
        print(f"The model is unsure of {len(unsure)}, all listed in unsure.txt. The least sure:")
        print(*(f"  {image}" for image in unsure[:10]), sep="\n")
    if faults:
        raise SystemExit("\n".join(faults))


def check(parser: ArgumentParser, arguments: Any) -> int:
    """Check a dataset's counts, images and shape maps."""
    cli.add_dataset_flags(parser)
    parser.add_argument("--value-range", **cli.VALUE_RANGE)
    flags = parser.parse_args(arguments)
    from vireid.data import MissingFilesError, check_dataset, read_dataset

    try:
        where = cli.picked(flags, "root", "shapes", "split", "test_fraction")
        dataset = read_dataset(flags.dataset, **where)
    except MissingFilesError as error:
        dataset = error.dataset  # The report names every missing file, beside the other faults.
    print(report := check_dataset(dataset, value_range=flags.value_range, progress=None))
    return 0 if report.ok else 1
