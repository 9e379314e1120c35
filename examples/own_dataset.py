"""Read your own pictures from a folder tree or a CSV file, and check them."""

import argparse

from vireid.data import check_dataset, read_dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a folder tree or a CSV file")
parser.add_argument("--shapes", help="the folder of shape maps")
parser.add_argument("--test-fraction", type=float, help="from 0 to 1 (default: 0.25)")
flags = parser.parse_args()

dataset = read_dataset("folder", flags.data, flags.shapes, test_fraction=flags.test_fraction)
print(check_dataset(dataset))
print("Held out for testing:", sorted({record.identity for record in dataset.test}))
