"""The part of a model that embeds, made fast."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from vireid._utils import check_choice
from vireid._utils.layers import (
    HOOK_ADVICE,
    Watching,
    copy_of,
    evaluating,
    is_hooked,
    is_stock,
    own_weights_only,
)
from vireid._utils.precision import autocast_off, full_float32
from vireid.models.backbones.resnet import StreamTaps
from vireid.models.inference.folding import cast_fused_layers, fuse_layers
from vireid.models.model import Branch, Head, ReIDModel, join_parts

Network = ReIDModel | Callable[[Tensor, Tensor], Tensor]
# On the CPU, maps of this many input pixels stay in cache and are recycled by the allocator.
CPU_CHUNK_PIXELS = 4 * 384 * 144
# float16 and TF32 both round each layer's inputs to 11 bits. Later layers magnify that error: a
# little in a trained network, and a great deal in a deep untrained one.
LEAST_COSINE = 0.9995  # 0.999 is the aim for every image, and only a sample is compared.
SAMPLE = 16  # The most images of one batch to compare.
FIRST_COMPARED = 64  # Every batch is sampled until this many images have agreed.
INTERVAL = 2048  # From then on, one batch is sampled after this many images.


class Plain(ReIDModel):
    """Any ``f(images, infrared)`` that gives ``(B, D)`` features, as a model that only embeds."""

    parts = ("features",)

    def __init__(self, network: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.heads = network, nn.ModuleDict({"features": nn.Identity()})
        self.owner = getattr(network, "__self__", None)  # A method's module is copied with it.
        self.is_copied = isinstance(network, nn.Module) or isinstance(self.owner, nn.Module)

    def forward(self, images: Tensor, infrared: Tensor, *_: Any, **__: Any) -> dict[str, Branch]:
        frames = images.shape[1] if images.ndim == 5 else 1
        images, infrared = images.flatten(0, -4), infrared[:, None].expand(-1, frames).flatten()
        # One modality at a time, since a two-stream network would return its visible rows first.
        if torch.compiler.is_exporting():  # A graph cannot split its batch.
            day, night = (self._run(images, torch.full_like(infrared, ir)) for ir in (False, True))
            found = night.where(infrared[:, None], day)
        else:
            sides = [rows for side in (~infrared, infrared) if len(rows := side.nonzero()[:, 0])]
            found = torch.cat([self._run(images[rows], infrared[rows]) for rows in sides])
            found = found[torch.cat(sides).argsort()]
        features = found.unflatten(0, (-1, frames)).mean(1)
        return {"features": Branch(features, features, None)}

    def _run(self, images: Tensor, infrared: Tensor) -> Tensor:
        with nullcontext() if self.is_copied else Watching(_refuse_training_mode):
            found = self.network(images, infrared)
        if not isinstance(found, Tensor) or found.ndim != 2 or found.shape[0] != images.shape[0]:
            got = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
            raise ValueError(f"the network must give ({len(images)}, D) features, got {got}")
        return found


def _refuse_training_mode(function: Any, _: Any, keywords: dict[str, Any]) -> None:
    """A function's layers cannot be copied, and in training mode they would mix the images."""
    if keywords.get("training") or function is Tensor.bernoulli_:
        raise ValueError(
            f"the function runs {function.__name__} in training mode: "
            "call eval() on its network, or pass the network itself"
        )


def unwrapped(model: Any) -> Any:
    """The model inside torch's wrappers for compiling, averaging and several GPUs."""
    model = getattr(model, "_orig_mod", model)
    wrappers = AveragedModel | nn.DataParallel | nn.parallel.DistributedDataParallel
    return unwrapped(model.module) if isinstance(model, wrappers) else model


def inference_copy(model: Network, parts: Sequence[str] | None = None) -> ReIDModel:
    """A frozen float32 copy with no classifier, and no shape stream unless ``parts`` name it."""
    if not callable(model) or re.match(r"timm\.|torchvision\.|torch\.nn\.", type(model).__module__):
        raise TypeError(
            f"model must be a model or f(images, infrared), got {type(model).__name__}; "
            "for a network of images alone, pass lambda images, infrared: network(images)"
        )
    model = model if isinstance(model, ReIDModel) else Plain(model)
    parts = model.parts if parts is None else parts
    if isinstance(parts, str) or not parts:
        raise ValueError(f"parts must be a non-empty list of branch names, got {parts!r}")
    for part in parts:
        check_choice("each part", part, list(model.heads))
    unused = [f"heads.{name}." for name in model.heads if name not in parts]
    unused += [f"heads.{name}.classifier." for name in parts if isinstance(model.heads[name], Head)]
    if "shape" in model.heads and "shape" not in parts:
        unused += ["shape.", "isr."]
    layers = list(model.named_modules(remove_duplicate=False))  # A layer may have two names.
    used = {id(layer) for name, layer in layers if not f"{name}.".startswith(tuple(unused))}
    # Seeding deepcopy's memo drops the others without copying them first.
    kept = copy_of(model, {id(one): None for _, one in layers if id(one) not in used})
    kept.heads = nn.ModuleDict({part: kept.heads[part] for part in parts})
    kept.parts = tuple(parts)
    return kept.float().eval().requires_grad_(False)


class _Shortcut:
    """A faster way to embed than full float32. As float32, it leaves torch free to use TF32."""

    def __init__(self, model: ReIDModel, precision: torch.dtype) -> None:
        self.model, self.precision = model, precision
        self.compared = self.unchecked = 0

    def agrees(self, fast: Tensor, in_float32: Callable[[Tensor], Tensor]) -> bool:
        """Check a batch's unit embeddings. ``in_float32`` embeds the rows that it is given."""
        doubtful = ~fast.isfinite().all(dim=1)
        self.unchecked += len(fast)
        if self.compared < FIRST_COMPARED or self.unchecked >= INTERVAL:
            sample = doubtful[:: -(-len(fast) // SAMPLE)].fill_(True)
            self.compared, self.unchecked = self.compared + len(sample), 0
        rows = doubtful.nonzero()[:, 0]
        if not len(rows):
            return True
        exact = in_float32(rows)
        is_close = (fast[rows] - exact).square().sum(dim=1) <= 2 * (1 - LEAST_COSINE)
        # What float32 cannot embed either is no fault of the precision.
        return bool(torch.all(is_close | ~exact.isfinite().all(dim=1)))


class InferenceNetwork(nn.Module):
    """A fast, frozen copy of a model that computes what :meth:`ReIDModel.embed` does.

    Batch normalisation, residuals and ReLUs are folded into the convolutions of this library's
    models on torchvision ResNets, wherever a block is exactly torchvision's, and the shape stream
    is dropped. A model with code of your own in it is not folded. It needs no compiler.

    A precision below float32 is kept only while it agrees with float32; see :doc:`/performance`.

    Args:
        model: The model, or a plain ``f(images, infrared)``, to copy. Later changes to it do not
            reach the copy.
        device: Where to run; by default where the model is. Do not move or cast the copy.
        parts: The branches to join, by default the model's own. ``"shape"`` needs shape images.
        precision: The fastest type to try: ``torch.float16``, ``torch.bfloat16``, or
            ``torch.float32``, which also rules out TF32. By default, a CUDA GPU starts from float16
            for the models that are folded and from TF32 for others, and other devices use float32.

    Example:
        >>> import torch
        >>> model = ScRL(10, "resnet18")
        >>> images, infrared = torch.randn(2, 3, 64, 32), torch.tensor([True, False])
        >>> fast = InferenceNetwork(model)(images, infrared)
        >>> torch.allclose(fast, model.embed(images, infrared), atol=1e-5)
        True
    """

    def __init__(
        self,
        model: Network,
        device: torch.device | str | None = None,
        *,
        parts: Sequence[str] | None = None,
        precision: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("precision", precision, (None, torch.float32, torch.float16, torch.bfloat16))
        self.model = inference_copy(model := unwrapped(model), parts).to(device)
        self._is_stock = not isinstance(self.model, Plain) and is_stock(self.model)
        # A hook is not copied, and may write to the original. The first batch will show that.
        self._unchecked: list[ReIDModel] = []  # In a list, the original does not become a layer.
        if isinstance(model, nn.Module) and is_hooked(*self.model.modules()):
            self._unchecked.append(model if isinstance(model, ReIDModel) else Plain(model))
        is_folded = self._is_stock and isinstance(self.model.taps, StreamTaps)
        if is_folded:
            fuse_layers(self.model)
        weight = next(self.model.parameters(), None)
        on_cuda = torch.device(device or getattr(weight, "device", "cpu")).type == "cuda"
        self._shortcuts: list[_Shortcut] = []
        half = precision or (torch.float16 if on_cuda and is_folded else torch.float32)
        if half != torch.float32:
            halved = copy_of(self.model) if is_folded else self.model
            cast_fused_layers(halved, half)
            self._shortcuts.append(_Shortcut(halved, half))
        if on_cuda and precision != torch.float32:
            self._shortcuts.append(_Shortcut(self.model, torch.float32))
        self.eval()

    @property
    def precision(self) -> torch.dtype:
        """The type in use now. It becomes float32 once a faster one has disagreed with that."""
        return next((shortcut.precision for shortcut in self._shortcuts), torch.float32)

    def train(self, mode: bool = True) -> "InferenceNetwork":
        """Stay in evaluation mode, even inside a module that trains."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None) -> Tensor:
        """``(B, D)`` float32 embeddings of unit length; the arguments are :class:`ReIDModel`'s."""
        self.model.check_inputs(images, infrared, shapes)
        inputs = [images, infrared] if shapes is None else [images, infrared, shapes]
        if not self._is_stock:  # Decoded pictures are channels-last.
            inputs = [tensor.contiguous() for tensor in inputs]
        if self._unchecked and shapes is None:
            self._compare(self._unchecked[0], images[:2].contiguous(), infrared[:2])
        for shortcut in self._shortcuts:
            half = None if shortcut.precision == torch.float32 else shortcut.precision
            with torch.autocast(images.device.type, half, enabled=half is not None):
                embeddings = _embed(shortcut.model, *inputs)
            if shortcut.agrees(embeddings, partial(self._in_float32, inputs)):
                return embeddings
            # A new list, since other threads may be going through the old one.
            self._shortcuts = [other for other in self._shortcuts if other is not shortcut]
        return self._in_float32(inputs, slice(None))

    def _compare(self, original: ReIDModel, images: Tensor, infrared: Tensor) -> None:
        found = self._in_float32([images, infrared], slice(None))
        weight = next(original.parameters(), images)
        with evaluating(original):
            branches = original(images.to(weight), infrared.to(weight.device))
        expected = join_parts(branches, self.model.parts).to(found)
        if found.shape != expected.shape or found.dist(expected) > 0.1:
            raise ValueError(HOOK_ADVICE)
        self._unchecked = []

    def _in_float32(self, inputs: list[Tensor], rows: Tensor | slice) -> Tensor:
        with autocast_off(inputs[0]), full_float32(convolutions_on=inputs[0].device):
            return _embed(self.model, *(tensor[rows] for tensor in inputs))


def _embed(
    model: ReIDModel, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
) -> Tensor:
    step = max(1, CPU_CHUNK_PIXELS * 3 // images[0].numel()) if images.is_cpu else len(images)
    embeddings = []
    with own_weights_only(model) if is_hooked(*model.modules()) else nullcontext():
        for start in range(0, len(images), step):
            rows = slice(start, start + step)
            inputs = images[rows].float(), infrared[rows]
            if shapes is None:
                embeddings.append(model.embed(*inputs))
            else:
                embeddings.append(join_parts(model(*inputs, shapes[rows].float()), model.parts))
    return torch.cat(embeddings)
