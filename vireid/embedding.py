"""From pictures to features, with a model's own preprocessing."""

import errno
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from vireid._checks import check_choice, check_count
from vireid._distributed import current_world, default_device, gather
from vireid._extras import track
from vireid._files import StrPath
from vireid._labels import as_modalities
from vireid._normalisation import DEVIATION, MEAN
from vireid.data import Dataset, Loader, Record, load_image, normalize
from vireid.data._tree import walk_images
from vireid.data.images import FILTERS
from vireid.data.loader import check_image_size, in_background
from vireid.data.records import describe
from vireid.data.training_set import TrainingSet
from vireid.features import FeatureSet
from vireid.models import InferenceNetwork, ReIDModel
from vireid.models.inference import Network, inference_copy
from vireid.modules import CrossAttention, GeM
from vireid.training import RunSettings
from vireid.training.settings import Builder
from vireid.training.stored import read_stored

__all__ = ["Embedder", "load_embedder"]

Picture = StrPath | Image.Image | Tensor | np.ndarray
Pixels = tuple[Tensor, Tensor | None, Tensor]  # uint8 images, uint8 shapes and the infrared mask


class Embedder:
    """A frozen model with its preprocessing. :func:`load_embedder` makes one from a run.

    Args:
        model: The trained model, which is copied. It may be any module or function
            ``f(images, infrared)`` from normalised images and a bool mask to ``(B, D)`` features.
        image_size: The ``(height, width)`` that it was trained at.
        resample: The filter that it was trained with, ``"lanczos"``, ``"bilinear"`` or
            ``"bicubic"``.
        flip: Average each embedding with the mirrored image's, as CAJ does.
        parts: The branches to use, by default the model's own.
        device: By default the GPU, if there is one.
        batch_size: Images at a time; by default 256 on a GPU and 32 on the CPU.
        trained_on: The dataset or records that it trained on, whose people are then never scored.
            Without it, the training part of any dataset is presumed to be.
        precision: The fastest type to try, as for :class:`~vireid.models.InferenceNetwork`.

    Attributes:
        model: The copy, on the CPU, without classifiers or shape stream.
        fingerprint: Names the weights and preprocessing; every result carries it. A function
            shows no weights, and has None.
        settings: The run's settings, if it was loaded from one.

    Example:
        >>> from PIL import Image
        >>> from vireid.models import Baseline
        >>> embedder = Embedder(Baseline(10, "resnet18"), (64, 32))
        >>> embedder.embed([Image.new("L", (40, 90), 128)], "infrared").features.shape
        (1, 512)
    """

    def __init__(
        self,
        model: Network,
        image_size: tuple[int, int],
        *,
        resample: str = "lanczos",
        flip: bool = False,
        parts: Sequence[str] | None = None,
        device: torch.device | str | None = None,
        batch_size: int | None = None,
        trained_on: Dataset | Sequence[Record] | None = None,
        precision: torch.dtype | None = None,
    ) -> None:
        check_image_size(image_size)
        check_choice("resample", resample, FILTERS)
        self.device = torch.device(device or default_device())
        usual = 256 if self.device.type == "cuda" else 32
        self.batch_size = usual if batch_size is None else batch_size
        check_count("batch_size", self.batch_size)
        self.image_size = (int(image_size[0]), int(image_size[1]))
        self.resample, self.flip = resample, bool(flip)
        self.model = inference_copy(model, parts).cpu()
        self.settings: RunSettings | None = None
        self.classes = _count_classes(model)
        self.trained_on = TrainingSet() if trained_on is None else TrainingSet.of(trained_on)
        self._network = InferenceNetwork(self.model, self.device, precision=precision)
        self.fingerprint = _fingerprint(self.model, [self.image_size, resample, bool(flip)])

    @property
    def precision(self) -> torch.dtype:
        """The type in use now. It becomes float32 once a faster one has disagreed with that."""
        return self._network.precision

    def embed(
        self,
        images: Picture | Iterable[Picture],
        modality: str | Sequence[str],
        *,
        identities: Any = None,
        cameras: Any = None,
        progress: bool | None = None,
    ) -> FeatureSet:
        """Embed pictures of any size. A picture's feature does not depend on the others.

        Args:
            images: One or several paths, PIL images, ``(3, H, W)`` tensors or ``(H, W, 3)`` arrays,
                or a batch of either. A folder stands for every picture under it. An array gives
                what its file would. None at all gives an empty set.
            modality: ``"visible"`` or ``"infrared"``, for all or for each.
            identities: Labels to keep with the features, one for all or one for each.
            cameras: Likewise.
            progress: Show a progress bar; by default for several batches, if tqdm is installed.
        """
        axes = getattr(images, "ndim", 0)
        single = isinstance(images, str | os.PathLike | Image.Image) or axes in (2, 3)
        given: Any = [images] if single else images
        pictures = [picture for one in given for picture in _pictures_in(one)]
        if not pictures:
            return self.embed(Image.new("RGB", (8, 8)), "visible")[:0]
        if "shape" in self.model.parts:
            raise ValueError("the shape branch needs shape maps: use embed_records")
        each, identities, cameras = (
            [labels] * len(pictures) if np.isscalar(labels) else labels
            for labels in (modality, identities, cameras)
        )
        modalities = as_modalities(each, len(pictures))
        on_disk = all(isinstance(picture, str | os.PathLike) for picture in pictures)
        # Built first, so that a bad label is refused before the long work.
        labels = FeatureSet(
            np.ones((len(pictures), 1)),
            identities,
            cameras,
            modalities,
            pictures if on_disk else None,
        )
        if on_disk and labels.identities is not None:
            rows = zip(pictures, labels.identities.tolist(), modalities, strict=True)
            records = [Record((Path(path),), name, kind) for path, name, kind in rows]
            labels = replace(labels, trained=self.trained_on.recognise(records))

        digests = np.zeros(len(pictures), np.uint64)

        def decode(start: int) -> Pixels:
            rows = range(start, min(start + self.batch_size, len(pictures)))
            arrays = np.stack([self._pixels(pictures, row) for row in rows])
            digests[rows] = _digests(arrays, modalities[rows])
            infrared = torch.from_numpy(modalities[rows] == "infrared")
            return torch.from_numpy(arrays).permute(0, 3, 1, 2), None, infrared

        starts = range(0, len(pictures), self.batch_size)
        features = self._run(in_background(decode, starts, self.device), len(starts), progress)
        return self._result(replace(labels, digests=digests), features)

    def embed_records(
        self,
        records: Sequence[Record],
        *,
        dataset: str | None = None,
        sharded: bool = False,
        progress: bool | None = None,
    ) -> FeatureSet:
        """Embed a dataset's images or tracklets, in order, with all that scoring them needs.

        Args:
            records: Such as ``dataset.test``.
            dataset: The name that selects their protocol, if no reader made the records.
            sharded: Split the work among ``torchrun``'s processes. All must call, and all get the
                whole result.
            progress: As for :meth:`embed`.
        """
        if isinstance(records, Sequence) and not records:
            return self.embed([], "visible")
        loader = Loader(
            records,
            self.image_size,
            resample=self.resample,
            shapes="shape" in self.model.parts,
            device=self.device,
            cache_bytes=0,
        )
        rank, size, _ = current_world() if sharded else (0, 1, None)
        share = -(-len(records) // size)
        rows = [(rank * share + row) % len(records) for row in range(share)]
        step = max(1, self.batch_size // loader.frames)
        batches = [rows[start : start + step] for start in range(0, share, step)]
        pixels = (batch[:3] for batch in loader.batches(batches))
        features = self._run(pixels, len(batches), progress if rank == 0 else False)
        if sharded:
            features = gather(features.to(self.device))[: len(records)].cpu()
        labels, trained = describe(records), self.trained_on.recognise(records)
        labels = replace(labels, dataset=dataset or labels.dataset, trained=trained)
        return self._result(labels, features)

    def _pixels(self, pictures: list[Any], row: int) -> np.ndarray:
        try:
            return load_image(pictures[row], self.image_size, self.resample)
        except (ValueError, TypeError) as error:
            raise type(error)(f"images[{row}]: {error}") from error

    def _run(self, batches: Iterable[Pixels], count: int, progress: bool | None) -> Tensor:
        results = []
        for images, shapes, infrared in track(batches, "Embedding", count, progress):
            inputs = [normalize(x.to(self.device)) for x in (images, shapes) if x is not None]
            infrared = infrared.to(self.device)
            features = self._network(inputs[0], infrared, *inputs[1:])
            if self.flip:
                mirrored = [x.flip(-1) for x in inputs]
                features = F.normalize(
                    features + self._network(mirrored[0], infrared, *mirrored[1:])
                )
            results.append(features.cpu())
        return torch.cat(results)

    def _result(self, labels: FeatureSet, features: Tensor) -> FeatureSet:
        if not (finite := features.isfinite().all(1)).all():
            raise ValueError(
                f"the model gave a NaN or infinite feature for item {finite.byte().argmin()}"
            )
        return replace(labels, features=features, model=self.fingerprint, flip=self.flip)


def _pictures_in(source: Picture) -> list[Any]:
    if not isinstance(source, str | os.PathLike) or not (source and Path(source).is_dir()):
        return [source]
    found = walk_images(Path(source).absolute())
    return [folder / name for folder, names in found for name in names]


def _digests(pictures: np.ndarray, modalities: np.ndarray) -> np.ndarray:
    """Of what the network is given, so a file, its copy and its array are one picture."""
    pairs = zip(pictures, modalities.tolist(), strict=True)
    hashes = (hashlib.sha256(kind.encode() + pixels.tobytes()) for pixels, kind in pairs)
    return np.frombuffer(b"".join(one.digest()[:8] for one in hashes), "<u8")


def _count_classes(model: Network) -> int | None:
    """What the model's builder was given, if the model shows it."""
    heads = model.heads.values() if isinstance(model, ReIDModel) else ()
    classifiers = [getattr(head, "classifier", None) for head in heads]
    return next((one.out_features for one in classifiers if isinstance(one, nn.Linear)), None)


def normalisation_of(model: ReIDModel) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and deviation that the model's backbone ends up seeing."""
    taps = getattr(model, "taps", None)
    return getattr(taps, "mean", MEAN), getattr(taps, "deviation", DEVIATION)


def _fingerprint(model: ReIDModel, preparation: list[Any]) -> str | None:
    """A hash of all that decides the features. Stored galleries hold it, so it must not change."""
    if not model.state_dict():
        return None
    if (normalisation := normalisation_of(model)) != (MEAN, DEVIATION):
        preparation = [*preparation, normalisation]
    exponents = [float(layer.p) for layer in model.modules() if isinstance(layer, GeM)]
    softmaxes = [layer.softmax for layer in model.modules() if isinstance(layer, CrossAttention)]
    digest = hashlib.sha256(json.dumps([preparation, model.parts, exponents, softmaxes]).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()[:16]


def load_embedder(path: StrPath, builder: Builder | None = None, **options: Any) -> Embedder:
    """Load a trained model with its preprocessing.

    Args:
        path: A run's folder or checkpoint, weights from
            :func:`~vireid.export.export_safetensors`, or an AGW or CAJ checkpoint. A file is
            known by its content, whatever its name.
        builder: For a model of your own, the function that builds it; see
            :class:`~vireid.training.Run`.
        **options: ``flip``, ``parts``, ``device``, ``batch_size``, ``trained_on`` and
            ``precision``, as for :class:`Embedder`.

    Example:
        >>> from vireid.training import Run, RunSettings, Trainer
        >>> settings = RunSettings(["ann", "bob"], "cri", "resnet18", image_size=(64, 32))
        >>> Run.create("trained", settings).save(Trainer(settings.build()), epoch=0)
        >>> load_embedder("trained").image_size
        (64, 32)
    """
    if (stored := read_stored(path)) is None:
        if Path(path).is_file():
            raise ValueError(f"{path} is no run, exported model, or AGW or CAJ checkpoint")
        absent = Path(path, "checkpoint.pt") if not Path(path).suffix else Path(path)
        raise FileNotFoundError(errno.ENOENT, "expected a trained model", str(absent))
    settings, header = stored.settings, stored.header or {}
    if options.get("flip") is None:
        options["flip"] = header.get("flip", False)
    model = stored.model(builder)
    embedder = Embedder(model, settings.image_size, resample=settings.resample, **options)
    embedder.settings = None if stored.is_foreign else settings
    embedder.classes = embedder.classes or header.get("classes")
    if "trained_on" not in options:
        embedder.trained_on = settings.training_set
    return embedder
