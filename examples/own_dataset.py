"""Read your own pictures from a folder tree or a CSV file, and check them."""

import argparse
from pathlib import Path

from vireid.data import check_dataset, read_csv, read_folder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a folder tree or a CSV file")
parser.add_argument("--shapes", help="the folder of shape maps")
flags = parser.parse_args()

read = read_csv if flags.data.is_file() else read_folder
dataset = read(flags.data, flags.shapes)
print(check_dataset(dataset))
print("Held out for testing:", sorted({record.identity for record in dataset.test}))
