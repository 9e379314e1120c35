"""Refusing to write a test set's features over anything else."""

from pathlib import Path

from vireid._files import StrPath
from vireid.features._load import load_features


def check_features_output(path: StrPath) -> None:
    """Only an earlier test set's features may be replaced. A gallery names no dataset."""
    if Path(path).exists() and Path(path).stat().st_size:
        try:
            old = load_features(path)
        except ValueError:
            old = None
        if old is None or old.dataset is None or old.model is None:
            raise FileExistsError(
                f"{path} would be overwritten, and is not a test set's features; name another file"
            )
