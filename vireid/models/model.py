"""What the models have in common: heads on named maps, their losses and the embedding."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vireid._utils import check_choice, check_count, check_type
from vireid._utils.arrays import check_infrared
from vireid._utils.layers import evaluating
from vireid.losses.pairs import class_numbers
from vireid.modules import BNNeck

Gather = Callable[[Tensor], Tensor]
MetricLoss = Callable[..., Tensor]


class Branch(NamedTuple):
    """One feature of a batch, at three depths.

    Attributes:
        pooled: ``(B, D)`` before the BNNeck, for metric losses.
        normalized: ``(B, D)`` after it, for retrieval.
        logits: ``(B, classes)``, or None for a branch with no classifier.
    """

    pooled: Tensor
    normalized: Tensor
    logits: Tensor | None


class Head(nn.Module):
    """Pooling, a BNNeck, and the classifier and metric loss that supervise them.

    Args:
        pool: From a map to ``(B, channels)``, such as :class:`~vireid.modules.GeM`.
        channels: Width of the feature.
        num_classes: Training identities, or None for no classifier.
        metric: ``metric(features, labels)``, or None. If it has a parameter named ``infrared``, it
            gets the modality too.

    Example:
        >>> import torch
        >>> from vireid.modules import GeM
        >>> Head(GeM(), 8, 5)(torch.rand(4, 8, 6, 3)).logits.shape
        torch.Size([4, 5])
    """

    def __init__(
        self,
        pool: nn.Module,
        channels: int,
        num_classes: int | None = None,
        metric: MetricLoss | None = None,
    ) -> None:
        super().__init__()
        if metric is not None and not callable(metric):
            raise TypeError(f"metric must be a loss function such as wrt_loss, got {metric!r}")
        self.pool, self.neck, self.metric = pool, BNNeck(channels), metric
        function: Any = getattr(metric, "forward", metric)
        self.asks_modality = bool(metric) and "infrared" in inspect.signature(function).parameters
        self.classifier = None
        if num_classes is not None:
            check_count("num_classes", num_classes)
            self.classifier = nn.Linear(channels, num_classes, bias=False)
            nn.init.normal_(self.classifier.weight, std=0.001)

    def forward(self, maps: Tensor, frames: int = 1, gather: Gather | None = None) -> Branch:
        """The branch of a batch in which each ``frames`` rows are one tracklet."""
        pooled, weight = self.pool(maps), getattr(self.neck, "weight", None)
        pooled = pooled if weight is None else pooled.to(weight.dtype)
        pooled = pooled.unflatten(0, (-1, frames)).mean(1)
        pooled = gather(pooled) if gather else pooled
        normalized = self.neck(pooled)
        logits = None if self.classifier is None else self.classifier(normalized)
        return Branch(pooled, normalized, logits)


class ReIDModel(nn.Module):
    """The interface of every model here. A subclass supplies :meth:`maps`, heads and parts.

    Images are ImageNet-normalised ``(B, 3, H, W)``, or tracklets ``(B, T, 3, H, W)`` whose pooled
    features are averaged. ``infrared`` is ``(B,)`` bool; the modalities may come in any order.
    ``shapes`` are laid out like the images, with one channel or three.

    Attributes:
        heads: A :class:`Head` for each branch, under any name. ``"shape"`` is the one that needs
            shape images.
        parts: The branches that make up the embedding.
        architecture: How it was built, as the ``model``, ``backbone`` and ``ablation`` of
            :class:`~vireid.training.RunSettings`. None if no such names describe it, and a stored
            copy then needs its builder.

    Example:
        >>> import torch
        >>> from vireid.losses import wrt_loss
        >>> from vireid.modules import GeM
        >>> class Mine(ReIDModel):
        ...     parts = ("body",)
        ...     def __init__(self, num_classes):
        ...         super().__init__()
        ...         self.conv = torch.nn.Conv2d(3, 8, 4, 4)
        ...         head = Head(GeM(), 8, num_classes, wrt_loss)
        ...         self.heads = torch.nn.ModuleDict({"body": head})
        ...     def maps(self, images, infrared, shapes=None):
        ...         return {"body": self.conv(images)}
        >>> model, labels = Mine(2), torch.tensor([0, 0, 1, 1])
        >>> list(model.losses(model(torch.randn(4, 3, 16, 8), labels == 0), labels))
        ['body_id', 'body_metric']
    """

    heads: nn.ModuleDict
    parts: tuple[str, ...]
    architecture: dict[str, Any] | None = None

    def maps(
        self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Each branch's map or tokens before pooling, for ``(B, 3, H, W)`` images."""
        raise NotImplementedError

    def forward(
        self,
        images: Tensor,
        infrared: Tensor,
        shapes: Tensor | None = None,
        *,
        gather: Gather | None = None,
    ) -> dict[str, Branch]:
        """Each branch by name. The ``"shape"`` branch is there only if ``shapes`` are given.

        With :func:`vireid.training.gather` as ``gather``, the branches hold every process's images,
        so the BNNecks and losses see the whole batch. Gather the labels too.
        """
        self.check_inputs(images, infrared, shapes)
        frames = images.shape[1] if images.ndim == 5 else 1
        maps = self.maps(
            images.flatten(0, -4),
            infrared.repeat_interleave(frames) if frames > 1 else infrared,
            None if shapes is None else shapes.expand_as(images).flatten(0, -4),
        )
        heads = [(name, head) for name, head in self.heads.items() if name in maps]
        return {name: head(maps[name], frames, gather) for name, head in heads}

    def check_inputs(self, images: Tensor, infrared: Tensor, shapes: Tensor | None) -> None:
        check_type("images", images, Tensor)
        laid_out = images.ndim in (4, 5) and images.shape[-3] == 3 and images.numel() > 0
        if not laid_out or not images.is_floating_point():
            raise ValueError(
                "images must be normalised floats of shape (B, 3, H, W) or (B, T, 3, H, W), "
                f"got {images.dtype} {tuple(images.shape)}"
            )
        check_infrared(infrared, images.shape[0])
        if shapes is None:
            return
        if "shape" not in self.heads:
            raise ValueError(f"shapes were given, but this {type(self).__name__} takes none")
        check_type("shapes", shapes, Tensor)
        layouts = images.shape, images[..., :1, :, :].shape
        if shapes.shape not in layouts or not shapes.is_floating_point():
            raise ValueError(
                "shapes must be normalised floats laid out like the images, "
                f"{tuple(images.shape)}, with 1 or 3 channels, "
                f"got {shapes.dtype} {tuple(shapes.shape)}"
            )

    def losses(
        self,
        branches: dict[str, Branch],
        labels: Tensor,
        infrared: Tensor | None = None,
        *,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """The named loss terms, whose plain sum is the training loss.

        Each supervised branch gives ``<branch>_id`` (cross-entropy) and ``<branch>_metric``.

        Args:
            branches: What :meth:`forward` returned.
            labels: ``(B,)`` class numbers.
            infrared: ``(B,)`` bool, for a metric loss that asks for it.
            label_smoothing: That of the ``<branch>_id`` terms.
        """
        if "shape" in self.heads and "shape" not in branches:
            raise ValueError("the losses need the shape branch: pass shapes to the model")
        terms = {}
        for name, branch in branches.items():
            head: Any = self.heads[name]
            labels = class_numbers(labels, branch.pooled.shape[0])
            if branch.logits is not None:
                logits, smoothing = branch.logits.float(), label_smoothing
                terms[f"{name}_id"] = F.cross_entropy(logits, labels, label_smoothing=smoothing)
            if head.metric is not None:
                if head.asks_modality and infrared is None:
                    raise ValueError("the metric loss asks for the modality: pass infrared too")
                modality = {"infrared": infrared} if head.asks_modality else {}
                terms[f"{name}_metric"] = head.metric(branch.pooled, labels, **modality)
        return terms

    @torch.no_grad()
    def embed(self, images: Tensor, infrared: Tensor) -> Tensor:
        """``(B, D)`` unit-length embeddings, computed in evaluation mode whatever the model's mode.

        Each of :attr:`parts` is scaled to unit length, and so is their concatenation.
        """
        with evaluating(self):
            self.check_inputs(images, infrared, None)
            weight = next(self.parameters(), images)
            return join_parts(self(images.to(weight.dtype), infrared), self.parts)


def join_parts(branches: dict[str, Branch], parts: Sequence[str]) -> Tensor:
    """The embedding that the named branches make."""
    for part in parts:
        check_choice("each part", part, branches)
    return unit(torch.cat([unit(branches[part].normalized.float()) for part in parts], dim=1))


def unit(rows: Tensor) -> Tensor:
    """``F.normalize``, through whose ONNX operator onnxruntime's quantiser cannot infer shapes."""
    if torch.compiler.is_exporting():
        return rows * rows.square().sum(1, keepdim=True).clamp_min(1e-24).rsqrt()
    return F.normalize(rows)


def match_device_and_type(model: nn.Module, network: nn.Module) -> None:
    """Give the layers that a model added to a network the network's device and type."""
    weight = next(network.parameters())
    for layer in model.children():
        if layer is not network:
            layer.to(weight.device, weight.dtype)
