import pytest
from PIL import Image

from tests.data import trees
from vireid.__main__ import main
from vireid.data import READERS, MissingFilesError, check_dataset, read_regdb


@pytest.fixture
def damaged(tmp_path):
    images, shapes = trees.write_regdb(tmp_path)
    faults = {
        "missing images": [images / "Visible/4/male_v_00000_4.bmp"],
        "unreadable images": [images / "Thermal/6/male_t_00001_6.bmp"],
        "missing shape maps": sorted(shapes.glob("Visible/[12]/*")),
        "unreadable shape maps": [shapes / "Thermal/1/male_t_00000_1.png"],
        "blank shape maps": [shapes / "Thermal/2/male_t_00000_2.png"],
    }
    for path in faults["missing images"] + faults["missing shape maps"]:
        path.unlink()
    for path in faults["unreadable images"] + faults["unreadable shape maps"]:
        path.write_bytes(path.read_bytes()[:60])
    Image.new("L", (16, 32)).save(faults["blank shape maps"][0])
    return images, shapes, faults


def test_one_report_holds_every_fault(damaged):
    images, shapes, faults = damaged
    with pytest.raises(MissingFilesError, match="and 3 more") as caught:
        read_regdb(images, shapes)
    report = check_dataset(caught.value.dataset)
    assert not report.ok
    assert (report.counts["shape maps"], report.counts["test images without a map"]) == (41, 0)
    assert {fault: paths for fault, paths in report.faults.items() if paths} == faults


def test_the_command_names_every_fault(damaged, capsys):
    images, shapes, faults = damaged
    assert (
        main(["check", "--dataset", "regdb", "--root", str(images), "--shapes", str(shapes)]) == 1
    )
    printed = capsys.readouterr().out
    assert all(str(path) in printed for paths in faults.values() for path in paths)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("sysu", "training identities 4 395"),
        ("regdb", "test infrared images 9 2,060"),
        ("llcm", "training visible images 36 16,946"),
        ("vcm", "test tracklets 15 10,802"),
    ],
)
def test_counts_stand_beside_the_published_ones(tmp_path, name, row):
    report = check_dataset(READERS[name](*getattr(trees, f"write_{name}")(tmp_path)), progress=True)
    assert report.ok
    assert row.split() in [line.split() for line in str(report).splitlines()]
    assert "counts differ from the published" in str(report)
