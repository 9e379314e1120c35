import importlib
from pathlib import Path

import pytest

API = Path(__file__).parents[1] / "docs/api"


@pytest.mark.parametrize(
    ("package", "module", "names"),
    [
        ("modules", "isr", "ISR"),
        ("modules", "afe", "AFE, AFEOutput"),
        ("modules", "sfp", "SFP"),
        ("losses", "wrt", "WRTLoss, wrt_loss"),
        ("models", "scrl", "ScRL"),
    ],
)
def test_a_documented_module_path_gives_the_packages_own_objects(package, module, names):
    statement = f"from vireid.{package}.{module} import {names}"
    assert f">>> {statement}\n" in (API / f"{package}.rst").read_text("utf-8")
    exec(statement, imported := {})
    parent = importlib.import_module(f"vireid.{package}")
    assert all(imported[name] is getattr(parent, name) for name in names.split(", "))
    assert getattr(parent, module).__name__ == f"vireid.{package}.{module}"  # Nothing shadows it.
