"""The inference network, for use without this library."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from vireid._utils import StrPath, require
from vireid._utils.arrays import DEVIATION, MEAN
from vireid._utils.files import atomic_write
from vireid.embedding import Embedder, normalisation_of
from vireid.models.model import unit
from vireid.training.migrations import FORMAT_VERSION
from vireid.training.stored import sample_of

__all__ = ["export_onnx", "export_safetensors"]


def export_onnx(embedder: Embedder, path: StrPath) -> None:
    """Write an ONNX model for any batch size and any mix of modalities.

    :doc:`/formats` describes its inputs, its output and its metadata.

    Example:
        >>> from vireid.embedding import Embedder
        >>> from vireid.models import CRI
        >>> export_onnx(Embedder(CRI(10, "resnet18"), (64, 32)), "model.onnx")
    """
    require("onnxscript", "export")
    header = json.dumps(_header(embedder))
    images = torch.zeros(2, *embedder.image_size, 3, dtype=torch.uint8)
    try:
        program = torch.onnx.export(
            _FromPixels(embedder).eval(),
            (images, torch.tensor([False, True])),
            input_names=["images", "infrared"],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"}, {0: torch.export.Dim.DYNAMIC}),
            opset_version=18,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ValueError(
            f"torch cannot trace this network for ONNX ({cause}). It must not fix its batch size, "
            "as int() of a shape does, nor index with a mask; torch.where can choose between stems"
        ) from error
    assert program is not None
    _cast_first(program.model.graph)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which hold the exporting machine's paths.
    program.model.metadata_props["vireid"] = header
    program.model.ir_version = 9  # The last that onnxruntime 1.17 opens; 10 adds nothing we use.
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())


def export_safetensors(embedder: Embedder, path: StrPath) -> None:
    """Write the weights without the shape stream, classifiers or training identities.

    :func:`~vireid.embedding.load_embedder` opens the file, with the same fingerprint. For a model
    of your own it needs your builder. The metadata is that of :func:`export_onnx`, and digests of
    the training pictures, by which scoring refuses their people.

    Example:
        >>> from vireid.embedding import Embedder
        >>> from vireid.models import CRI
        >>> export_safetensors(Embedder(CRI(10, "resnet18"), (64, 32)), "model.safetensors")
    """
    header: dict[str, Any] = _header(embedder) | {"marks": sorted(embedder.trained_on.marks)}
    if embedder.fingerprint is None:
        raise ValueError("the embedder wraps a function, which shows no weights: give the module")
    header["sample"] = sample_of(embedder.model, embedder.image_size)
    # Cloned, since safetensors refuses weights that share memory.
    state = {name: one.contiguous().clone() for name, one in embedder.model.state_dict().items()}
    content = require("safetensors.torch", "export").save(state, {"vireid": json.dumps(header)})
    with atomic_write(path) as file:
        file.write(content)


def _cast_first(graph: Any) -> None:
    """TensorRT lets only a Cast take a uint8 input, so even its shape is read after the Cast."""
    uses = list(graph.inputs[0].uses())
    cast = next(node for node, _ in uses if node.op_type == "Cast")
    for node, index in uses:
        if node is not cast:
            node.replace_input_with(index, cast.outputs[0])
    graph.sort()


def _header(embedder: Embedder) -> dict[str, Any]:
    if not isinstance(embedder, Embedder):
        raise TypeError(f"embedder must be an Embedder, got {type(embedder).__name__}")
    if "shape" in embedder.model.parts:
        raise ValueError("embedder uses the shape branch, which is for training and not exported")
    architecture = embedder.model.architecture
    if settings := embedder.settings:  # Only these tell CAJ from AGW.
        architecture = None if settings.needs_builder else settings.architecture
    mean, deviation = normalisation_of(embedder.model)
    return {
        "version": FORMAT_VERSION,
        "architecture": architecture,
        "classes": embedder.classes,
        "builder_options": settings.builder_options if settings else {},
        "trained_on": {"dataset": embedder.trained_on.dataset, "split": embedder.trained_on.split},
        "parts": embedder.model.parts,
        "fingerprint": embedder.fingerprint,
        "image_size": embedder.image_size,
        "resample": embedder.resample,
        "value_range": embedder.value_range,
        "frames": embedder.frames,
        "colour_order": "RGB",
        "mean": mean,
        "deviation": deviation,
        "flip": embedder.flip,
    }


class _FromPixels(nn.Module):
    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.model, self.flip = embedder.model, embedder.flip

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        pixels = (images.float() / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)
        normalized = pixels.permute(0, 3, 1, 2).contiguous()
        views = [normalized, normalized.flip(-1)] if self.flip else [normalized]
        return unit(torch.stack([self.model.embed(view, infrared) for view in views]).sum(0))
