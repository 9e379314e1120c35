"""Records for torch's own DataLoader."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from vireid.data._decoder import Decoder
from vireid.data.batch import Batch, BatchWithoutShapes
from vireid.data.records import Record
from vireid.data.sampler import SeededIndex


class ImageDataset(Dataset[Batch | BatchWithoutShapes]):
    """Records as a torch dataset, whose collated batches go straight to :func:`augment_batch`.

    An item is one row of a :class:`Batch`, in uint8 and not augmented. Without shape maps it is the
    named tuple ``(images, infrared, labels)``, whose ``shapes`` attribute is None. Nothing is
    cached; :class:`Loader` decodes each file only once.

    A tracklet gives six frames, one from each sixth. Under an :class:`IdentitySampler` they are
    random, and follow its seed and epoch whatever the workers; otherwise each is its sixth's first.

    Args:
        records: What to load.
        image_size: ``(height, width)``.
        resample: ``"lanczos"``, ``"bilinear"`` or ``"bicubic"``.
        shapes: Also load the shape maps. By default, if every record has them.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> records = synthetic_dataset(train_identities=2, test_identities=1).train
        >>> sampler = IdentitySampler(records, identities=2, instances=2)
        >>> loader = DataLoader(ImageDataset(records, (64, 32)), batch_sampler=sampler)
        >>> images, shapes, infrared, labels = augment_batch(next(iter(loader)))
        >>> len(loader), images.shape, shapes.shape
        (5, torch.Size([8, 3, 64, 32]), torch.Size([8, 3, 64, 32]))
    """

    def __init__(
        self,
        records: Sequence[Record],
        image_size: tuple[int, int],
        *,
        resample: str = "lanczos",
        shapes: bool | None = None,
    ) -> None:
        self._decoder = Decoder(records, image_size, resample, shapes)

    def __len__(self) -> int:
        return len(self._decoder.records)

    def __getitem__(self, index: int) -> Batch | BatchWithoutShapes:
        decoder = self._decoder
        rng = np.random.default_rng(index.seed) if isinstance(index, SeededIndex) else None
        pixels = torch.empty(decoder.layout, dtype=torch.uint8)
        decoder.fill(pixels.numpy()[None], [index], rng)
        images, *shapes = pixels.squeeze(0).split(3, dim=-3)
        infrared, label = map(torch.tensor, (decoder.is_infrared(index), decoder.label(index)))
        if shapes:
            return Batch(images, shapes[0], infrared, label)
        return BatchWithoutShapes(images, infrared, label)
