"""The commands that make a trained model, score it and export it."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from vireid import cli

HHCR = ("hhcr", "hhcr_published")
STAGES = ("heterogeneous", "homogeneous", "symmetric")


def train(parser: ArgumentParser, arguments: Any) -> Any:
    """Train with a paper's recipe, then score the last epoch."""
    add = parser.add_argument
    add("--output", metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add("--resume", action="store_true", help="go on with the run in --output, if there is one")
    add("--model", help="the model and its recipe: scrl (default), baseline, cri, agw or caj")
    add("--ablation", metavar="NAME", help="a variant of ScRL, such as sfp or sfp-isr")
    add("--backbone", help="a torchvision ResNet or a timm model (default: resnet50)")
    add("--weights", help="a hub name, a file, a run to fine-tune, or 'none' (default: pretrained)")
    add("--val-fraction", type=float, help="the share of training people to validate on")
    add("--seed", type=int)
    add("--precision", choices=["float32", "bfloat16", "float16"], help="default: the fastest")
    add("--compile", action=BooleanOptionalAction, help="default: for long GPU runs")
    add("--cache-gb", type=float, help="memory for decoded pictures (default: half the free)")
    _add_data_flags(parser, "dataset (default: synthetic)")
    add = parser.add_argument_group("recipe (default: the paper's)").add_argument
    add("--image-size", type=int, nargs=2, metavar=("H", "W"))
    add("--resample", choices=["lanczos", "bilinear", "bicubic"])
    add("--epochs", type=int)
    add("--steps-per-epoch", type=int)
    add("--identities", type=int, help="per batch, over all processes")
    add("--instances", type=int, help="per identity and modality")
    add("--rate", type=float)
    add("--head-factor", type=float, help="the classifiers' rate, as a multiple of --rate")
    add("--warmup", type=int, help="in epochs")
    add("--milestones", type=int, nargs="*", action="extend", help="where the rate falls tenfold")
    add("--label-smoothing", type=float)
    add("--ema", type=float, metavar="DECAY", help="score a moving average of the weights")
    add("--wrt", choices=["paper", "agw", "caj"], help="the form of the WRT loss")
    flags = parser.parse_args(arguments)
    from vireid.training import fit, join_world

    own, options = _own_dataset(flags), vars(flags)
    del options["reader"]
    dataset = options.pop("dataset")
    if (report := fit(None, own or dataset, **options)) and join_world().rank == 0:
        print(report)
    return report


def evaluate(parser: ArgumentParser, arguments: Any) -> Any:
    """Score trained models under their dataset's protocol; several get a mean and a spread."""
    add = parser.add_argument
    add("models", nargs="+", metavar="RUN_DIR", help="or exported weights, or an AGW checkpoint")
    add("--all", action="store_true", help="SYSU-MM01's four settings, or else both directions")
    add("--features", type=Path, metavar="FILE", help="write the test set's features")
    add("--flip", action="store_true", default=None, help="average with the mirrored image")
    add = partial(add, nargs="+", action="extend")
    add("--parts", metavar="BRANCH", help="such as appearance, student or shape")
    add("--without", choices=STAGES, default=[], help="parts of HHCR to switch off")
    cli.add_scoring_flags(parser)
    _add_data_flags(parser, "dataset (default: the run's)")
    flags = parser.parse_args(arguments)
    from vireid.evaluation import save_reports, summarize
    from vireid.rerank import RERANKERS
    from vireid.scoring import dataset_for, score_model
    from vireid.training import join_world

    if flags.without and not set(flags.rerank) & set(HHCR):
        raise ValueError("--without needs --rerank hhcr or hhcr_published")
    if flags.features and len(flags.models) > 1:
        raise ValueError(f"--features takes one model's features, got {len(flags.models)} models")
    if flags.features and flags.json and flags.json.resolve() == flags.features.resolve():
        raise ValueError("--features and --json must be different files")
    changed = {n: partial(RERANKERS[n], **dict.fromkeys(flags.without, False)) for n in HHCR}
    how = cli.picked(flags, "rerank_cameras", "allow_trained", "features")
    how |= cli.protocol_options(flags) | {"rerank": [changed.get(n, n) for n in flags.rerank]}
    world, own, by_model = join_world(), _own_dataset(flags), []
    for embedder in (cli.embedder_of(model, flags) for model in flags.models):
        where = cli.picked(flags, "root", "shapes", "split", "test_fraction")
        dataset = own or dataset_for(embedder, flags.dataset, **where)
        by_model.append(score_model(embedder, dataset, every_setting=flags.all, **how))
    reports = [report for each in by_model for report in each]
    summaries = [summarize(each) for each in zip(*by_model, strict=True)] if by_model[1:] else []
    if world.rank == 0:
        print(*(summaries or reports), sep="\n\n")
        if flags.json:
            save_reports(flags.json, reports, summaries)
    return reports


def export(parser: ArgumentParser, arguments: Any) -> None:
    """Write a model's inference network as .safetensors and .onnx files."""
    parser.add_argument("model", type=Path, help="a run's folder, or a file such as best.pt")
    parser.add_argument("--output", metavar="NAME", help="without suffix (default: by the model)")
    cli.add_builder_flag(parser)
    flags = parser.parse_args(arguments)
    from vireid.export import export_onnx, export_safetensors

    beside = flags.model / "model" if flags.model.is_dir() else flags.model.with_suffix("")
    taken = (Path(f"{beside}.{suffix}").exists() for suffix in ("safetensors", "onnx"))
    if not (flags.output or flags.model.is_dir()) and any(taken):
        raise FileExistsError(f"an export named {beside} is there already; give --output")
    embedder = cli.embedder_of(flags.model, flags)
    for write, suffix in (export_safetensors, "safetensors"), (export_onnx, "onnx"):
        write(embedder, path := f"{flags.output or beside}.{suffix}")
        print(f"Wrote {path}")


def _add_data_flags(parser: ArgumentParser, title: str) -> None:
    cli.add_model_flags(parser)
    cli.add_dataset_flags(parser, title)
    meaning = "for a Dataset of your own: a Python file with read(), or with NAME"
    reader = partial(cli.function_in, "read")
    parser.add_argument("--reader", type=reader, metavar="FILE[:NAME]", help=meaning)


def _own_dataset(flags: Namespace) -> Any:
    """What ``--reader`` reads. It takes over the dataset's other flags, as keywords."""
    if not flags.reader:
        return None
    given = cli.picked(flags, "dataset", "root", "shapes", "split", "test_fraction")
    vars(flags).update(dict.fromkeys(given))
    return flags.reader(**given)
