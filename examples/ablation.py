"""Run one of the ScRL paper's ablation tables over several seeds, and print it.

Any other flag goes to the training script. Run the command again to go on after an interruption.
"""

import argparse
import runpy
from collections.abc import Sequence
from pathlib import Path

from vireid.cli import run_command
from vireid.embedding import load_embedder
from vireid.evaluation import Report, results_table
from vireid.scoring import score_model

TABLES = {
    5: {"Baseline": "baseline", "+SFP": "sfp", "+ISR": "sfp-isr", "+AFE": "scrl"},
    6: {
        "Appearance alone": "isr-appearance",
        "Sum": "isr-sum",
        "Shape query": "isr-shape-query",
        "ISR": "scrl",
    },
    7: {"No AFE": "sfp-isr", "No fused WRT": "afe-no-wrt", "AFE": "scrl"},
    8: {
        "No AFE": "sfp-isr",
        "1 stage": "afe-1-stage",
        "2 stages": "scrl",
        "3 stages": "afe-3-stages",
    },
}


def alone(run: str, branch: str) -> Report:
    return score_model(load_embedder(run, parts=[branch]))[0]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--table", type=int, choices=TABLES, default=5)
    add("--seeds", type=int, nargs="+", action="extend", help="default: 0 1 2")
    add("--output", required=True, help="gets the runs, and the table as .md, .tex and .csv")
    add("--alone", nargs="+", action="extend", default=[], help="branches to score by themselves")
    add("--script", default=Path(__file__).with_name("train.py"), help="the training script")
    flags, training = parser.parse_known_args(arguments)
    given = {flag.split("=")[0] for flag in training}
    if taken := given & {"--model", "--ablation", "--builder", "--seed"}:
        parser.error(f"leave out {taken.pop()}: the table and --seeds choose each run's model")
    training.insert(0, "--dataset=synthetic")  # A later --dataset wins.
    train, seeds = runpy.run_path(str(flags.script))["main"], flags.seeds or [0, 1, 2]

    reports: dict[str, list[Report]] = {}
    for label, variant in TABLES[flags.table].items():
        choice = ["--model" if variant in ("baseline", "scrl") else "--ablation", variant]
        runs = {seed: f"{flags.output}/{variant}-seed{seed}" for seed in seeds}
        reports[label] = [
            train([*training, *choice, "--seed", str(seed), "--output", run, "--resume"])
            for seed, run in runs.items()
        ]
        for branch in flags.alone:
            if variant != "baseline" or branch == "appearance":
                reports[f"{label}, {branch} alone"] = [alone(run, branch) for run in runs.values()]

    table = results_table(reports, columns=["Rank-1", "mAP", "mINP"])
    for suffix in ("md", "tex", "csv"):
        table.save(f"{flags.output}/table{flags.table}.{suffix}")
    print(f"\nTable {flags.table}, over seeds {seeds}. {table}")


if __name__ == "__main__":
    run_command(main)
