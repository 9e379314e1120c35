import subprocess
import sys
from pathlib import Path

from vireid import __version__
from vireid._utils import track


def test_help_and_version_load_no_torch():
    code = """
import contextlib, sys
from vireid.__main__ import main
for line in ["--version", "--help", "score --help", "table --help", "check --help"]:
    with contextlib.suppress(SystemExit):
        main(line.split())
assert not {"torch", "numpy"} & set(sys.modules)
"""
    root = Path(__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert result.returncode == 0 and result.stdout.startswith(f"vireid {__version__}\n")
    assert all(f"usage: vireid {name}" in result.stdout for name in ("score", "table", "check"))


def test_progress_in_a_log_file_is_a_few_lines(capsys, monkeypatch):
    clock = iter(range(0, 10**6, 10))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    assert len(list(track(range(1000), "Working", 1000, None))) == 1000
    assert 1 <= capsys.readouterr().err.count("Working") <= 4
