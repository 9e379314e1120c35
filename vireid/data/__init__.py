"""Datasets: reading them from disk, checking them and feeding them to a model."""

from vireid.data._tree import MissingFilesError
from vireid.data.benchmarks import read_llcm, read_regdb, read_sysu, read_vcm
from vireid.data.check import DatasetReport, check_dataset
from vireid.data.images import load_image
from vireid.data.own import read_csv, read_folder
from vireid.data.readers import READERS
from vireid.data.records import Dataset, Record
from vireid.data.shapes import load_shape

__all__ = [
    "READERS",
    "Dataset",
    "DatasetReport",
    "MissingFilesError",
    "Record",
    "check_dataset",
    "load_image",
    "load_shape",
    "read_csv",
    "read_folder",
    "read_llcm",
    "read_regdb",
    "read_sysu",
    "read_vcm",
]
