import os
import subprocess
import sys
from pathlib import Path

import report

ROOT = Path(__file__).parents[1]
FAULTY_ROWS = """
import os, threading

def run(name, folder):
    print("began", name)
    if name == "raises":
        raise ValueError("no good")
    if name == "crashes":
        os._exit(3)
    if name == "hangs":
        threading.Event().wait()
"""


def test_the_small_report_has_every_row(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/report.py", "--small"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    text = (tmp_path / "vireid-report.txt").read_text("utf-8")
    assert ended.returncode == 0, text
    assert all(f"== {name}: ok" in text for name in report.ROWS)
    for words in ("torch 2.", "hhcr_trials", "width 512", "one query", "decoding", "ms against"):
        assert words in text


def test_a_failing_row_does_not_stop_the_others(tmp_path, monkeypatch):
    (tmp_path / "faulty_rows.py").write_text(FAULTY_ROWS)
    monkeypatch.syspath_prepend(tmp_path)
    from faulty_rows import run

    rows, file = {"raises": 1, "crashes": 1, "hangs": 1e-3, "works": 1}, tmp_path / "report.txt"
    assert not report.write_report(rows, file, 100, run)
    text = file.read_text("utf-8")
    for words in ("raises: FAILED", "no good", "crashes: CRASHED", "began crashes", "works: ok"):
        assert words in text
    assert "hangs: OUT OF TIME" in text and "Did not pass: raises, crashes, hangs" in text
    assert "<vireid>" in text and str(ROOT) not in text


def test_the_report_names_nobody(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: r"C:\Users\Ana Li")
    monkeypatch.setattr("getpass.getuser", lambda: "ana")
    monkeypatch.setattr("platform.node", lambda: "lab-7")
    text = r"C:\Users\Ana Li\a 'C:\\Users\\Ana Li' C:/Users/Ana Li pytest-of-ana@lab-7 banana"
    assert report.anonymous(text) == r"<home>\a '<home>' <home> pytest-of-<user>@<host> banana"
