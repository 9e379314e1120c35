import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vireid._utils import require

ROOT = Path(__file__).parents[1]
STANDALONE = ("modules", "losses", "rerank", "metrics")
EXTRAS = {"matplotlib", "tensorboard", "safetensors", "huggingface_hub", "onnx", "timm"}
EXTRAS |= {"transformers", "tifffile", "imagecodecs", "netpbmfile", "sklearn"}
WITHOUT_EXAMPLE = {
    "ABLATIONS",
    "BENCHMARKS",
    "READERS",
    "RERANKERS",
    "Dataset",
    "DatasetReport",
    "Record",
    "Scores",
    "Summary",
}
PUBLIC = {
    "cli": """
        add_builder_flag add_dataset_flags add_model_flags add_scoring_flags protocol_options
        run_command
    """,
    "data": """
        READERS Augmented Batch Dataset DatasetReport IdentitySampler Loader
        MissingFilesError Record augment check_dataset load_image load_shape
        ShapeMaps make_shapes
        normalize read_csv read_dataset read_folder read_llcm read_regdb read_sysu read_vcm
        synthetic_dataset ImageDataset augment_batch channel_adaptive_grey channel_exchange
        channel_random_erasing crop_and_flip random_channel_copy random_erasing
    """,
    "embedding": "Embedder load_embedder",
    "evaluation": """
        Report Spread Summary choose_protocol load_report load_reports save_reports score
        summarize ResultsTable results_table
    """,
    "export": "export_onnx export_safetensors",
    "features": "FeatureSet load_features",
    "losses": """
        TripletLoss WRTLoss sfp_feature_loss sfp_prototype_loss triplet_loss
        wrt_loss HeteroCentreTripletLoss hetero_centre_triplet_loss
        centre_separation_loss contrastive_loss sfp_gated_loss
    """,
    "metrics": "OperatingPoint Scores choose_threshold evaluate",
    "models": """
        ABLATIONS CRI Backbone Baseline Branch Head InferenceNetwork ReIDModel ScRL ShapeGuided
        backbone_defaults call_two_streams load_agw Striped
    """,
    "modules": "AFE ISR SFP AFEOutput BNNeck CrossAttention GeM Stripe",
    "plots": "plot_activations plot_cmc plot_distances plot_ranking plot_tsne",
    "protocols": "BENCHMARKS Benchmark Protocol cross_modal_protocol llcm_protocol sysu_protocol",
    "rerank": """
        RERANKERS HHCRSettings HHCRTrial TopK PreparedGallery aim alpha_qe
        ca_jaccard camera_gnn ecn gcr gnn hhcr hhcr_published hhcr_topk hhcr_trials k_reciprocal
    """,
    "scoring": "dataset_for score_model validate",
    "search": "Calibration Gallery Match",
    "training": """
        Run RunSettings Trainer TrainingError World gather join_world rate_factor
        load_trained default_rates start_run worth_compiling
    """,
}


def modules_after_importing(*packages):
    imports = "".join(f"import vireid.{package}; " for package in packages)
    code = f"import sys; {imports}print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert result.stderr == "" and result.stdout.count("\n") == 1
    return set(result.stdout.split())


@pytest.mark.parametrize("package", STANDALONE)
def test_core_packages_stand_alone(package):
    others = {f"vireid.{name}" for name in PUBLIC if name != package}
    assert not modules_after_importing(package) & {*others, "torchvision"}


def test_importing_is_silent_and_loads_no_extra():
    assert not modules_after_importing(*PUBLIC) & EXTRAS


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "vireid\[plot\]"'):
        require("matplotlib", "plot")


@pytest.mark.parametrize("package", PUBLIC)
def test_public_names_are_recorded_and_documented(package):
    module = importlib.import_module(f"vireid.{package}")
    assert sorted(module.__all__) == sorted(PUBLIC[package].split())
    for name in set(module.__all__) - WITHOUT_EXAMPLE:
        value = getattr(module, name)
        is_result = isinstance(value, type) and issubclass(value, tuple | Exception)
        assert is_result or ">>>" in value.__doc__, name
    assert (ROOT / f"docs/api/{package}.rst").exists()


def test_the_readme_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    exec(code, names := {})
    assert names["distances"].shape == (len(names["query"]), len(names["gallery"]))
