"""Shape-centred representation learning, and its paper's ablations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vireid._utils import StrPath, check_choice
from vireid.losses import contrastive_loss, wrt_loss
from vireid.losses.sfp import sfp_feature_loss, sfp_gated_loss, sfp_prototype_loss
from vireid.models.backbones import AnyBackbone, make_streams
from vireid.models.backbones.own import Backbone
from vireid.models.backbones.taps import Taps
from vireid.models.model import Branch, Head, MetricLoss, ReIDModel, match_device_and_type
from vireid.modules import AFE, ISR, SFP, GeM

BlockFactory = Callable[[int], nn.Module]


class ScRL(ReIDModel):
    r"""ScRL: an appearance stream that learns body shape from a second, training-only stream.

    Its branches are ``"appearance"`` (enhanced by AFE), ``"fused"``, ``"student"`` and, given shape
    images, ``"shape"``. The embedding joins the first and third, so it needs no shape image. The
    eight terms of :meth:`losses` sum to Eq. 18:

    .. math:: L = L^a_{id} + L^a_{wrt} + L^q_{id} + L^q_{wrt} + L^s_{id} + L^s_{wrt}
              + L_{kd} + L_{kd\_ce}

    That is the **published** form, which halves a transformer's accuracy in short runs. In **our
    own, gated** form, the student trains the shape classifier too, has a contrastive loss, and is
    pulled by :func:`~vireid.losses.sfp_gated_loss`. Do not report its scores as the paper's.

    Args:
        num_classes, backbone, weights, image_size: As for :class:`Baseline`.
        metric: The loss on each supervised pooled feature.
        isr: Makes, from a channel count, the block after shape stages 1 and 2. None leaves it out.
        afe: Likewise for the block after stage 4. None also leaves out the fused branch.
        fused_metric: Apply ``metric`` to the fused branch.
        published: Which form to train; by default the paper's on a torchvision ResNet, and ours on
            any other backbone. Both have the same weights, and a resumed run keeps its form.

    Example:
        >>> import torch
        >>> model = ScRL(num_classes=2, backbone="resnet18")
        >>> images, shapes = torch.randn(4, 3, 64, 32), torch.randn(4, 3, 64, 32)
        >>> infrared, labels = torch.tensor([True, False, False, True]), torch.tensor([0, 0, 1, 1])
        >>> terms = model.losses(model(images, infrared, shapes), labels)
        >>> sum(terms.values()).backward()
        >>> len(terms), model.embed(images, infrared).shape
        (8, torch.Size([4, 1024]))
    """

    parts = ("appearance", "student")

    def __init__(
        self,
        num_classes: int,
        backbone: AnyBackbone = "resnet50",
        weights: StrPath | None = None,
        *,
        image_size: tuple[int, int] = (384, 144),
        metric: MetricLoss = wrt_loss,
        isr: BlockFactory | None = ISR,
        afe: BlockFactory | None = AFE,
        fused_metric: bool = True,
        published: bool | None = None,
    ) -> None:
        super().__init__()
        check_choice("published", published, (None, True, False))
        self.appearance, self.taps, make_shape = make_streams(backbone, weights, image_size, True)
        self.shape = make_shape()
        self.published = not isinstance(self.taps, Taps) if published is None else published
        *early, width = self.taps.widths
        if isr and not early:
            raise ValueError("ISR needs early layers: give the Backbone isr_after, or set isr=None")
        self.isr = nn.ModuleList(map(isr, early) if isr else [])
        self.sfp = SFP(self.taps.last_stage(self.appearance))
        self.afe = afe(width) if afe else None
        self.heads = nn.ModuleDict({"appearance": Head(GeM(), width, num_classes, metric)})
        if afe:
            self.heads["fused"] = Head(GeM(), width, num_classes, metric if fused_metric else None)
        self.heads["shape"] = Head(GeM(), width, num_classes, metric)
        self.heads["student"] = Head(GeM(), width)  # It borrows the shape classifier.
        match_device_and_type(self, self.appearance)
        usual = {"isr": ISR, "afe": AFE, "fused_metric": True}
        given = {"isr": isr, "afe": afe, "fused_metric": fused_metric}
        for ablation, changes in [(None, {}), *ABLATIONS.items()]:
            if type(self) is ScRL and isinstance(backbone, str) and given == usual | changes:
                self.architecture = {"model": "scrl", "backbone": backbone, "ablation": ablation}

    def maps(
        self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
    ) -> dict[str, Tensor]:
        early, appearance, replay = self.taps.read(self.appearance, images, infrared)
        maps = {"appearance": appearance, "student": replay(self.sfp)}
        if self.afe is not None:
            maps["appearance"], maps["fused"] = self.afe(maps["student"], appearance)

        def restore(index: int, shape: Tensor) -> Tensor:
            return self.isr[index](shape, early[index], infrared) if len(self.isr) else shape

        if shapes is not None:
            maps["shape"] = self.taps.restored(self.shape, shapes, infrared, restore)
        return maps

    def losses(
        self,
        branches: dict[str, Branch],
        labels: Tensor,
        infrared: Tensor | None = None,
        *,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """:meth:`ReIDModel.losses`, with ``sfp_feature`` (Eq. 9) and ``sfp_prototype`` (Eq. 10).

        Our form has ``sfp_gated``, ``student_id`` and ``student_contrastive`` in their place.
        """
        terms = super().losses(branches, labels, infrared, label_smoothing=label_smoothing)
        classifier: Any = self.heads["shape"].classifier
        student, teacher = branches["student"], branches["shape"]
        if self.published:
            terms["sfp_feature"] = sfp_feature_loss(student.pooled, teacher.pooled)
            terms["sfp_prototype"] = sfp_prototype_loss(
                student.normalized, classifier.weight, labels
            )
            return terms
        assert teacher.logits is not None
        features, logits = student.normalized, classifier(student.normalized).float()
        terms["sfp_gated"] = sfp_gated_loss(features, teacher.normalized, teacher.logits, labels)
        terms["student_id"] = F.cross_entropy(
            logits, labels.long(), label_smoothing=label_smoothing
        )
        terms["student_contrastive"] = contrastive_loss(features, labels)
        return terms


class ShapeGuided(ScRL):
    """ISR, SFP and AFE added to any network: ``ScRL(num_classes, Backbone(network, ...))``.

    Args:
        network: The network. A copy of it becomes the shape stream.
        num_classes: Training identities.
        isr_after: Early layers, named as in ``network.named_modules()``, that ISR follows.
        last_stage: The layer that SFP copies and AFE follows.
        example: A batch of images.
        metric: This, ``isr``, ``afe`` and ``published`` are as for :class:`ScRL`.
        **options: ``layout``, ``call``, ``mean`` and ``deviation``, as for :class:`Backbone`.

    Example:
        >>> import torch, torchvision
        >>> network, images = torchvision.models.resnet18().eval(), torch.randn(2, 3, 64, 32)
        >>> model = ShapeGuided(
        ...     network, 10, isr_after=["layer1", "layer2"], last_stage="layer4", example=images
        ... )
        >>> model.network_output(images).equal(network(images))
        True
    """

    def __init__(
        self,
        network: nn.Module,
        num_classes: int,
        *,
        isr_after: Sequence[str],
        last_stage: str | Sequence[str],
        example: Tensor,
        metric: MetricLoss = wrt_loss,
        isr: BlockFactory | None = ISR,
        afe: BlockFactory | None = AFE,
        published: bool = False,
        **options: Any,
    ) -> None:
        layers = {"isr_after": isr_after, "last_stage": last_stage, "example": example}
        backbone = Backbone(network, **layers, **options)  # type: ignore[arg-type]
        super().__init__(
            num_classes, backbone, metric=metric, isr=isr, afe=afe, published=published
        )

    def network_output(self, images: Tensor, infrared: Tensor | None = None) -> Any:
        """The network's own output with AFE in place, which is unchanged until training starts.

        A network that takes the modality needs ``infrared``, and gives its visible images first.
        """
        assert isinstance(self.taps, Taps)
        if infrared is None and self.taps.call is not None:
            raise ValueError("this network takes the modality, so infrared must be given")
        infrared = images.new_zeros(len(images), dtype=torch.bool) if infrared is None else infrared
        enhanced = self.maps(images, infrared)["appearance"]
        return self.taps.with_last_replaced(self.appearance, images, infrared, enhanced)


class AppearanceInPlace(nn.Module):
    """Table 6, settings 1 and 2: the infrared appearance map replaces or joins the shape map."""

    def __init__(self, channels: int, *, keep_shape: bool) -> None:
        super().__init__()
        self.keep_shape = keep_shape

    def forward(self, shape_map: Tensor, appearance_map: Tensor, infrared: Tensor) -> Tensor:
        restored = shape_map + appearance_map if self.keep_shape else appearance_map
        return torch.where(infrared.view(-1, *[1] * (restored.ndim - 1)), restored, shape_map)


class ShapeQueryISR(ISR):
    """Table 6, setting 3: the shape map alone is the query."""

    def forward(
        self, shape_map: Tensor, appearance_map: Tensor, infrared: Tensor | None = None
    ) -> Tensor:
        return self.attention(shape_map, appearance_map, shape_map, infrared)


#: Keywords for :class:`ScRL`, by name: ``ScRL(395, **ABLATIONS["sfp-isr"])``.
ABLATIONS: dict[str, dict[str, Any]] = {
    "sfp": {"isr": None, "afe": None},
    "sfp-isr": {"afe": None},
    "isr-appearance": {"isr": partial(AppearanceInPlace, keep_shape=False)},
    "isr-sum": {"isr": partial(AppearanceInPlace, keep_shape=True)},
    "isr-shape-query": {"isr": ShapeQueryISR},
    "afe-no-wrt": {"fused_metric": False},
    "afe-1-stage": {"afe": partial(AFE, stages=1)},
    "afe-3-stages": {"afe": partial(AFE, stages=3)},
}
