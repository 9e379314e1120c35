"""Run one of the ScRL paper's ablation tables over several seeds, and print it.

Any other flag goes to train.py. Run the command again to go on after an interruption.
"""

import argparse
from collections.abc import Sequence

import evaluate
import train

from vireid.evaluation import summarize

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
FIGURES = {"rank1": "Rank-1", "mean_ap": "mAP", "mean_inp": "mINP"}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--table", type=int, choices=TABLES, default=5)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--output", required=True, help="gets one run for each variant and seed")
    add("--alone", nargs="+", default=[], metavar="BRANCH", help="also score these, such as shape")
    flags, training = parser.parse_known_args(arguments)
    if taken := {"--model", "--ablation", "--seed"} & {flag.split("=")[0] for flag in training}:
        parser.error(f"{taken.pop()} is set by the table and --seeds")
    training.insert(0, "--dataset=synthetic")  # A later --dataset wins.

    rows = [["", *FIGURES.values(), *(f"{branch} Rank-1" for branch in flags.alone)]]
    for label, variant in TABLES[flags.table].items():
        choice = ["--model" if variant in ("baseline", "scrl") else "--ablation", variant]
        runs = {seed: f"{flags.output}/{variant}-seed{seed}" for seed in flags.seeds}
        summary = summarize(
            train.main([*training, *choice, "--seed", str(seed), "--output", run, "--resume"])
            for seed, run in runs.items()
        )
        rows.append([label, *(str(summary.plain[figure]) for figure in FIGURES)])
        for branch in flags.alone:
            if variant == "baseline" and branch != "appearance":
                rows[-1].append("-")
            else:
                reports = evaluate.main([*runs.values(), "--parts", branch])
                rows[-1].append(str(summarize(reports).plain["rank1"]))

    print(f"\nTable {flags.table}: per cent, mean ± standard deviation over seeds {flags.seeds}")
    for row in rows:
        print(f"{row[0]:<18}" + "".join(f"{cell:>18}" for cell in row[1:]))


if __name__ == "__main__":
    evaluate.run_command(main)
