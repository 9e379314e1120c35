"""Make a shape map for every image under a folder, with any segmentation model.

Run it again to carry on after an interruption. Judge the maps by OUTPUT/contact_sheet.png.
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
    add("--model", help="a Python file that defines build_model() (default: DeepLabV3)")
    add("--weights", help="a state dictionary for the model")
    add("--classes", type=int, nargs="+", help="the body's classes (default with --model: not 0)")
    add("--size", type=int, nargs=2, default=[384, 192], metavar=("H", "W"), help="model input")
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    defined = runpy.run_path(flags.model) if flags.model else {}
    if flags.model and "build_model" not in defined:
        raise ValueError(f"--model must define build_model(), but {flags.model} does not")
    maps, faults = make_shapes(
        flags.root,
        flags.output,
        defined["build_model"]() if flags.model else None,
        weights=flags.weights,
        classes=flags.classes,
        size=flags.size,
    )
    total = len(maps) + len(faults)
    print(f"{len(maps)} of {total} maps are in {flags.output}; look at contact_sheet.png")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
