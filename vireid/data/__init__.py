"""Datasets: reading them from disk, checking them and feeding them to a model."""

from vireid.data._tree import MissingFilesError
from vireid.data.augmentations import (
    channel_adaptive_grey,
    channel_exchange,
    channel_random_erasing,
    crop_and_flip,
    random_channel_copy,
    random_erasing,
)
from vireid.data.batch import Batch
from vireid.data.benchmarks import read_llcm, read_regdb, read_sysu, read_vcm
from vireid.data.check import DatasetReport, check_dataset
from vireid.data.dataset import Dataset
from vireid.data.image_dataset import ImageDataset
from vireid.data.images import load_image
from vireid.data.loader import Loader
from vireid.data.own import read_csv, read_folder
from vireid.data.readers import READERS, read_dataset
from vireid.data.records import Record
from vireid.data.sampler import IdentitySampler
from vireid.data.segmentation import ShapeMaps, make_shapes
from vireid.data.shapes import load_shape
from vireid.data.synthetic import synthetic_dataset
from vireid.data.transforms import Augmented, augment, augment_batch, normalize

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
