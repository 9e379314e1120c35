"""The part of a model that embeds, made fast."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vireid._checks import check_choice, check_type
from vireid.models._fused import fuse_layers
from vireid.models.guided import ShapeGuided
from vireid.models.model import ReIDModel, join

# On the CPU, maps of this many input pixels stay in cache and are recycled by the allocator.
CPU_CHUNK_PIXELS = 4 * 384 * 144


def inference_copy(model: ReIDModel, parts: Sequence[str] | None = None) -> ReIDModel:
    """A frozen float32 copy with no classifier, and no shape stream unless ``parts`` name it."""
    check_type("model", model, ReIDModel)
    parts = model.parts if parts is None else parts
    if isinstance(parts, str) or not parts:
        raise ValueError(f"parts must be a non-empty list of branch names, got {parts!r}")
    for part in parts:
        check_choice("each part", part, list(model.heads))
    unused = [head for name, head in model.heads.items() if name not in parts]
    unused += [head.classifier for head in model.heads.values()]  # type: ignore[misc]
    if "shape" not in parts:
        unused += [getattr(model, name) for name in ("shape", "isr") if hasattr(model, name)]
    # Seeding deepcopy's memo drops these without copying them first.
    kept = copy.deepcopy(model, {id(module): None for module in unused})
    kept.heads = nn.ModuleDict({part: kept.heads[part] for part in parts})
    kept.parts = tuple(parts)
    return kept.float().eval().requires_grad_(False)


class InferenceNetwork(nn.Module):
    """A fast, frozen copy of a model that computes what :meth:`ReIDModel.embed` does.

    Batch normalisation, residuals and ReLUs are folded into our ResNets' convolutions, and the
    shape stream is dropped. It needs no compiler. On a GPU our ResNets run in float16; all else
    is float32.

    Args:
        model: The model to copy. Later changes to it do not reach the copy.
        device: Where to run; by default where the model is. Do not move or cast the copy.
        parts: The branches to join, by default the model's own. ``"shape"`` needs shape images.

    Example:
        >>> import torch
        >>> from vireid.models import ScRL
        >>> model = ScRL(10, "resnet18")
        >>> images, infrared = torch.randn(2, 3, 64, 32), torch.tensor([True, False])
        >>> fast = InferenceNetwork(model)(images, infrared)
        >>> torch.allclose(fast, model.embed(images, infrared), atol=1e-5)
        True
    """

    def __init__(
        self,
        model: ReIDModel,
        device: torch.device | str | None = None,
        *,
        parts: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.model = inference_copy(model, parts).to(device)
        # Hooks need a foreign network's own layers, whose range may also exceed float16's.
        self._ours = not isinstance(model, ShapeGuided)
        if self._ours:
            fuse_layers(self.model)
        self.eval()

    def train(self, mode: bool = True) -> "InferenceNetwork":
        """Stay in evaluation mode, even inside a module that trains."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None) -> Tensor:
        """``(B, D)`` float32 embeddings of unit length; the arguments are :class:`ReIDModel`'s."""
        self.model.check_inputs(images, infrared, shapes)
        step = len(images)
        if images.is_cpu:
            step = max(1, CPU_CHUNK_PIXELS * 3 // images[0].numel())
        embeddings = []
        with torch.autocast(
            images.device.type, torch.float16, enabled=images.is_cuda and self._ours
        ):
            for start in range(0, len(images), step):
                rows = slice(start, start + step)
                shape_rows = None if shapes is None else shapes[rows].float()
                branches = self.model(images[rows].float(), infrared[rows], shape_rows)
                embeddings.append(join(branches, self.model.parts))
        return torch.cat(embeddings)
