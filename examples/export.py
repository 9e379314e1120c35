"""Export a run to ONNX and safetensors, then embed a picture with onnxruntime."""

import argparse
import os
from pathlib import Path

import numpy as np

from vireid.cli import add_builder_flag
from vireid.data import load_image
from vireid.embedding import load_embedder
from vireid.export import export_onnx, export_safetensors

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime sends it unless told before it starts.
import onnxruntime

onnxruntime.disable_telemetry_events()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="a run's folder, or a checkpoint such as best.pt")
parser.add_argument("picture", help="an infrared picture to compare the results on")
add_builder_flag(parser)
flags = parser.parse_args()

stem = flags.run / "model" if flags.run.is_dir() else flags.run.with_suffix("")
embedder = load_embedder(flags.run, flags.builder, device="cpu")
export_safetensors(embedder, f"{stem}.safetensors")
export_onnx(embedder, f"{stem}.onnx")

pixels = load_image(flags.picture, embedder.image_size, embedder.resample, embedder.value_range)
runtime = onnxruntime.InferenceSession(f"{stem}.onnx")
(embeddings,) = runtime.run(None, {"images": pixels[None], "infrared": np.array([True])})
difference = abs(embeddings - embedder.embed(flags.picture, "infrared").features).max()
print(f"Wrote {stem}.onnx and {stem}.safetensors")
print(f"Largest difference from torch: {difference:.1e}")
