"""Export a run to ONNX and safetensors, then embed a picture with onnxruntime."""

import argparse

import numpy as np
import onnxruntime

from vireid.cli import add_builder_flag
from vireid.data import load_image
from vireid.embedding import load_embedder
from vireid.export import export_onnx, export_safetensors

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run's folder, which gets model.onnx and model.safetensors")
parser.add_argument("picture", help="an infrared picture to compare the results on")
add_builder_flag(parser)
flags = parser.parse_args()

embedder = load_embedder(flags.run, flags.builder, device="cpu")
export_safetensors(embedder, f"{flags.run}/model.safetensors")
export_onnx(embedder, f"{flags.run}/model.onnx")

pixels = load_image(flags.picture, embedder.image_size, embedder.resample)
runtime = onnxruntime.InferenceSession(f"{flags.run}/model.onnx")
(embeddings,) = runtime.run(None, {"images": pixels[None], "infrared": np.array([True])})
difference = abs(embeddings - embedder.embed(flags.picture, "infrared").features).max()
print(f"Largest difference from torch: {difference:.1e}")
