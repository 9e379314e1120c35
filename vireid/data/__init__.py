"""Datasets: reading them from disk, checking them and feeding them to a model.

A reader's ``shapes`` is a folder of shape maps that mirrors its ``root``. An augmentation's
``generator`` is its source of randomness, and must be on the images' device.
"""

from vireid.data.augmentation import Augmented, augment, augment_batch, normalize
from vireid.data.augmentation.steps import (
    channel_adaptive_grey,
    channel_exchange,
    channel_random_erasing,
    crop_and_flip,
    random_channel_copy,
    random_erasing,
)
from vireid.data.datasets import READERS, read_dataset
from vireid.data.datasets.benchmarks import read_llcm, read_regdb, read_sysu, read_vcm
from vireid.data.datasets.check import DatasetReport, check_dataset
from vireid.data.datasets.own import read_csv, read_folder
from vireid.data.datasets.records import Dataset, Record
from vireid.data.datasets.synthetic import synthetic_dataset
from vireid.data.datasets.tree import MissingFilesError
from vireid.data.images import load_image
from vireid.data.images.maps import load_shape
from vireid.data.loading import Batch, ImageDataset, Loader
from vireid.data.loading.sampler import IdentitySampler
from vireid.data.shapes import ShapeMaps, make_shapes

__all__ = [
    "READERS",
    "Augmented",
    "Batch",
    "Dataset",
    "DatasetReport",
    "IdentitySampler",
    "ImageDataset",
    "Loader",
    "MissingFilesError",
    "Record",
    "ShapeMaps",
    "augment",
    "augment_batch",
    "channel_adaptive_grey",
    "channel_exchange",
    "channel_random_erasing",
    "check_dataset",
    "crop_and_flip",
    "load_image",
    "load_shape",
    "make_shapes",
    "normalize",
    "random_channel_copy",
    "random_erasing",
    "read_csv",
    "read_dataset",
    "read_folder",
    "read_llcm",
    "read_regdb",
    "read_sysu",
    "read_vcm",
    "synthetic_dataset",
]
