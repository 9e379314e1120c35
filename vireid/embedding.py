"""From pictures to features, with a model's own preprocessing."""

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
from torch import Tensor

from vireid._utils import StrPath, check_choice, check_count, track
from vireid._utils.arrays import DEVIATION, MAY_BE_TRAINED, MEAN, as_modalities
from vireid._utils.benchmarks import MODALITIES
from vireid._utils.distributed import current_world, default_device, gather
from vireid._utils.layers import is_hooked, noise
from vireid.data import Dataset, Loader, Record, load_image, normalize
from vireid.data.datasets.records import labels_of
from vireid.data.datasets.tree import walk_images
from vireid.data.images import Picture, Range, check_preprocessing, crops_of
from vireid.data.loading.ahead import in_threads
from vireid.data.loading.sampler import FRAMES_PER_TRACKLET, sample_frames
from vireid.features import FeatureSet
from vireid.models import InferenceNetwork, ReIDModel
from vireid.models.inference import Network, inference_copy, unwrapped
from vireid.modules import CrossAttention, GeM
from vireid.training.people import TrainingSet, UnknownPeopleError
from vireid.training.settings import Builder, RunSettings
from vireid.training.stored import open_stored

__all__ = ["Embedder", "load_embedder"]


# A batch as it was decoded: uint8 images and shapes, the infrared mask, and the pictures' digests.
Pixels = tuple[Tensor, Tensor | None, Tensor, np.ndarray]


class Embedder:
    """A frozen model with its preprocessing. :func:`load_embedder` makes one from a run.

    Args:
        model: The trained model, which is copied. It may be any module or function
            ``f(images, infrared)`` from normalised images and a bool mask to ``(B, D)`` features,
            which is called on one modality at a time.
        image_size: The ``(height, width)`` that it was trained at.
        resample, value_range: Those that it was trained with; see :func:`~vireid.data.load_image`.
        frames: How many to take of each tracklet, evenly spaced; by default six.
        flip: Average each embedding with the mirrored image's, as CAJ does.
        parts: The branches to use, by default the model's own.
        device: By default the GPU, if there is one.
        batch_size: Images at a time; by default 256 on a GPU and 32 on the CPU.
        trained_on: The dataset or records that it trained on, whose people are then never scored.
            Without it, the training part of any dataset is presumed to be.
        same_people: Asked for when a folder has none of the training pictures, yet may have the
            training people. True if it is a converted copy, and False if its people are others.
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
        value_range: Range | None = None,
        frames: int | None = None,
        flip: bool = False,
        parts: Sequence[str] | None = None,
        device: torch.device | str | None = None,
        batch_size: int | None = None,
        trained_on: Dataset | Sequence[Record] | None = None,
        same_people: bool | None = None,
        precision: torch.dtype | None = None,
    ) -> None:
        check_preprocessing(image_size, resample, value_range, frames)
        check_choice("same_people", same_people, (None, True, False))
        self.device = torch.device(device or default_device())
        usual = 256 if self.device.type == "cuda" else 32
        self.batch_size = usual if batch_size is None else batch_size
        check_count("batch_size", self.batch_size)
        self.image_size = (int(image_size[0]), int(image_size[1]))
        self.resample, self.flip, self.same_people = resample, bool(flip), same_people
        self.value_range: Any = None if value_range is None else tuple(map(float, value_range))
        self.frames = frames or FRAMES_PER_TRACKLET
        self.model = inference_copy(model := unwrapped(model), parts).cpu()
        self.settings: RunSettings | None = None
        heads = model.heads.values() if isinstance(model, ReIDModel) else ()
        counts = (getattr(getattr(head, "classifier", None), "out_features", 0) for head in heads)
        self.classes = next(filter(None, counts), None)  # What the model's builder was given.
        self.trained_on = TrainingSet() if trained_on is None else TrainingSet.of(trained_on)
        self._network = InferenceNetwork(model, self.device, parts=parts, precision=precision)
        if is_hooked(*self.model.modules()) and "shape" not in self.model.parts:  # Fail early.
            images = -noise(torch.empty(0, device=self.device), self.image_size)
            self._network(images, torch.arange(len(images), device=self.device) > 0)
        preparation = [self.image_size, resample, self.flip, *(self.value_range or ())]
        self.fingerprint = _fingerprint(self.model, preparation)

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
        tracklet: bool = False,
        progress: bool | None = None,
    ) -> FeatureSet:
        """Embed pictures of any size. A picture's feature does not depend on the others.

        Args:
            images: One or several paths, PIL images, ``(3, H, W)`` tensors or ``(H, W, 3)`` arrays,
                or a batch of either. A folder stands for every picture under it. An array gives
                what its file would. None at all gives an empty set.
            modality: ``"visible"`` or ``"infrared"``, for all or for each.
            identities, cameras: Labels to keep with the features, one for all or one for each.
            tracklet: The pictures are one person's frames, in order, and give one feature.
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
        frames, taken = 1, pictures
        if tracklet:
            taken = [pictures[at] for at in sample_frames(len(pictures), self.frames)]
            frames, pictures = self.frames, pictures[:1]
        each, identities, cameras = (
            [labels] * len(pictures) if np.isscalar(labels) else labels
            for labels in (modality, identities, cameras)
        )
        modalities = as_modalities(each, len(pictures))
        paths = pictures if all(isinstance(picture, Path) for picture in pictures) else None
        # Built first, so that a bad label is refused before the long work.
        labels = FeatureSet(np.ones((len(pictures), 1)), identities, cameras, modalities, paths)
        if labels.identities is not None:
            files = [(picture,) if isinstance(picture, Path) else () for picture in pictures]
            records = map(Record, files, labels.identities.tolist(), modalities)
            labels = self.marked(labels, list(records))

        def decode(start: int) -> Pixels:
            rows = range(len(taken))[start * frames : (start + self.batch_size) * frames]
            arrays = torch.from_numpy(np.stack([self._pixels(taken, row) for row in rows]))
            images = arrays.permute(0, 3, 1, 2).unflatten(0, (-1, frames)).squeeze(1)
            infrared = torch.from_numpy(modalities[start : start + len(images)] == "infrared")
            return _with_digests((images, None, infrared))

        starts = range(0, len(pictures), self.batch_size)
        return self._result(labels, *self._run(in_threads(decode, starts), len(starts), progress))

    def embed_boxes(
        self, frame: Picture, boxes: Any, modality: str, *, bgr: bool = False
    ) -> tuple[FeatureSet, np.ndarray]:
        """Embed the people whom a detector has found in one frame.

        Args:
            frame: A picture, as for :meth:`embed`.
            boxes: ``(N, 4)`` pixels: left, top, right and bottom. They are cut to the frame.
            modality: ``"visible"`` or ``"infrared"``.
            bgr: The frame's channels are in OpenCV's order.

        Returns:
            The features, and the row of ``boxes`` that each is of. An empty box gets none.
        """
        crops = crops_of(frame, boxes, bgr)
        rows = np.flatnonzero([crop.size for crop in crops])
        return self.embed([crops[row] for row in rows], modality, progress=False), rows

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
        labels = self.marked(labels_of(records), records)
        how: Any = {name: vars(self)[name] for name in ("resample", "value_range", "frames")}
        how |= {"shapes": "shape" in self.model.parts, "cache_bytes": 0}
        loader = Loader(records, self.image_size, **how)
        rank, size, _ = current_world() if sharded else (0, 1, None)
        share = -(-len(records) // size)
        rows = [(rank * share + row) % len(records) for row in range(share)]
        step = max(1, self.batch_size // loader.frames)
        batches = [rows[start : start + step] for start in range(0, share, step)]
        pixels = in_threads(_with_digests, loader.batches(batches))
        found = self._run(pixels, len(batches), progress if rank == 0 else False)
        if sharded:
            found = [gather(one.to(self.device))[: len(records)].cpu() for one in found]
        return self._result(replace(labels, dataset=dataset or labels.dataset), *found)

    def marked(self, labels: FeatureSet, records: Sequence[Record]) -> FeatureSet:
        """The labels, with whom the model trained on. If nobody knows, only scoring will ask.

        :meta private:
        """
        try:
            return replace(labels, trained=self.trained_on.recognise(records, self.same_people))
        except UnknownPeopleError:
            return replace(labels, settings=(labels.settings or {}) | {MAY_BE_TRAINED: True})

    def _pixels(self, pictures: list[Any], row: int) -> np.ndarray:
        try:
            return load_image(pictures[row], self.image_size, self.resample, self.value_range)
        except (ValueError, TypeError) as error:
            raise type(error)(f"images[{row}]: {error}") from error

    def _run(self, batches: Iterable[Pixels], count: int, progress: bool | None) -> list[Tensor]:
        """The features, and their pictures' digests."""
        results, digests = [], []
        for images, shapes, infrared, known in track(batches, "Embedding", count, progress):
            inputs = [normalize(x.to(self.device)) for x in (images, shapes) if x is not None]
            infrared = infrared.to(self.device)
            features = self._network(inputs[0], infrared, *inputs[1:])
            if self.flip:
                inputs = [x.flip(-1) for x in inputs]
                features = F.normalize(features + self._network(inputs[0], infrared, *inputs[1:]))
            results.append(features.cpu())
            digests.append(known)
        return [torch.cat(results), torch.from_numpy(np.concatenate(digests))]

    def _result(self, labels: FeatureSet, features: Tensor, digests: Tensor) -> FeatureSet:
        if not (finite := features.isfinite().all(1)).all():
            raise ValueError(
                f"the model gave a NaN or infinite feature for item {finite.byte().argmin()}"
            )
        labels = replace(labels, digests=digests.numpy().view(np.uint64))
        return replace(labels, features=features, model=self.fingerprint, flip=self.flip)


def _pictures_in(source: Picture) -> list[Any]:
    if not isinstance(source, str | os.PathLike):
        return [source]
    if not source:  # It would stand for the working folder.
        raise ValueError('images must name files or folders, got ""')
    if not Path(source).is_dir():
        return [Path(source).absolute()]
    found = walk_images(Path(source).absolute())
    return [folder / name for folder, names in found for name in names]


def _with_digests(batch: Sequence[Any]) -> Pixels:
    """Digests are of what the network is given, so a file, its copy and its array are alike."""
    images, shapes, infrared = batch[:3]
    kinds = (MODALITIES[is_infrared].encode() for is_infrared in infrared.tolist())
    pictures = zip(kinds, images.movedim(-3, -1).contiguous().numpy(), strict=True)
    hashes = b"".join(hashlib.sha256(kind + one.tobytes()).digest()[:8] for kind, one in pictures)
    return images, shapes, infrared, np.frombuffer(hashes, "<i8")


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
        **options: ``flip``, ``parts``, ``device``, ``batch_size``, ``trained_on``,
            ``same_people``, ``value_range``, ``frames`` and ``precision``; see :class:`Embedder`.

    Example:
        >>> from vireid.training import Run, RunSettings, Trainer
        >>> settings = RunSettings(["ann", "bob"], "cri", "resnet18", image_size=(64, 32))
        >>> Run.create("trained", settings).save(Trainer(settings.build()), epoch=0)
        >>> load_embedder("trained").image_size
        (64, 32)
    """
    stored = open_stored(path)
    settings, given = stored.settings, {k: v for k, v in options.items() if v is not None}
    options = settings.preprocessing | {"flip": stored.flip} | given
    embedder = Embedder(stored.model(builder), **options)
    embedder.settings = None if stored.is_foreign else settings
    embedder.classes = embedder.classes or stored.classes
    if "trained_on" not in options:
        embedder.trained_on = stored.training_set
    return embedder
