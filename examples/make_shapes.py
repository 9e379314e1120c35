"""Make a shape map for every image under a folder, with SAM 2.1 or a model of your own.

Run it again to carry on after an interruption, or when images have changed.
Judge the maps by OUTPUT/contact_sheet.png.
"""

import argparse
import runpy
import sys
from pathlib import Path

from vireid.data import make_shapes


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("root", type=Path, help="the images")
    add("output", type=Path, help="where the maps go, under the images' relative names")
    add("--model", help="a Python file that defines build_model() (default: SAM 2.1 tiny)")
    add("--weights", help="with --model: its state dictionary")
    add("--classes", type=int, nargs="+", help="with --model: the body's classes (default: not 0)")
    add("--size", type=int, nargs=2, metavar=("H", "W"), help="with --model: its input (384 192)")
    add("--value-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="of deep pictures")
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    defined = runpy.run_path(flags.model) if flags.model else {}
    if flags.model and "build_model" not in defined:
        raise ValueError(f"--model must define build_model(), but {flags.model} does not")
    maps, faults, unsure = make_shapes(
        flags.root,
        flags.output,
        defined["build_model"]() if flags.model else None,
        weights=flags.weights,
        classes=flags.classes,
        size=flags.size,
        value_range=flags.value_range,
    )
    total = len(maps) + len(faults)
    print(f"{len(maps)} of {total} maps are in {flags.output}; look at contact_sheet.png")
    if unsure:
        print(f"The model is unsure of {len(unsure)}, all listed in unsure.txt. The least sure:")
        print(*(f"  {image}" for image in unsure[:10]), sep="\n")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
