import json
import os
import stat
import struct
import sys

import pytest

from vireid.evaluation import Report, save_reports
from vireid.features import FeatureSet
from vireid.metrics import Scores
from vireid.search import Gallery

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
ACCESS_LIST = "system.posix_acl_access"


@pytest.fixture
def file(tmp_path):
    """A file that exists, under the usual umask."""
    before = os.umask(0o022)
    (tmp_path / "gallery.npz").write_bytes(b"old")
    yield tmp_path / "gallery.npz"
    os.umask(before)


@pytest.fixture
def other_group(file):
    groups = ({4321} if os.getuid() == 0 else set(os.getgroups())) - {file.stat().st_gid}
    if not groups:
        pytest.skip("this user has one group")
    os.chown(file, -1, group := groups.pop())
    return group


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def report(value):
    return Report(Scores([1.0] * 20, value, value, 5, 0), None, {})


def save(path):
    gallery = Gallery()
    gallery.add(FeatureSet([[1.0, 0.0]], ["ann"]))
    gallery.save(path, overwrite=True)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode_even_through_a_link(file, mode):
    file.chmod(mode)
    (link := file.with_name("link.npz")).symlink_to(file)
    save(link)
    assert mode_of(file) == mode and len(Gallery.load(file)) == 1


def test_a_new_file_follows_the_umask(file):
    save(file.with_name("new.npz"))
    assert mode_of(file.with_name("new.npz")) == 0o644


def test_a_draft_is_private_from_its_creation(file, monkeypatch):
    file.chmod(0o600)
    monkeypatch.setattr(os, "fchmod", lambda *_: None)
    save(file)
    assert mode_of(file) == 0o600


def test_a_report_that_is_set_aside_and_its_successor_stay_private(file):
    path = file.with_name("report.json")
    report(0.5).save(path)
    path.chmod(0o600)
    save_reports(path, [report(0.6)], replace=False)
    assert mode_of(path) == mode_of(file.with_name("report.1.json")) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        report(0.5).save(pipe)
        assert pipe.is_fifo() and json.load(reader)["plain"]["mean_ap"] == 0.5


def test_the_group_is_kept(file, other_group):
    file.chmod(0o640)
    save(file)
    assert (file.stat().st_gid, mode_of(file)) == (other_group, 0o640)


def test_another_group_does_not_inherit_the_access(file, other_group, monkeypatch):
    def refuse(*_):
        raise PermissionError

    file.chmod(0o640)
    monkeypatch.setattr(os, "fchown", refuse)
    save(file)
    assert file.stat().st_gid != other_group and mode_of(file) == 0o600


def test_an_access_list_is_kept(file):
    # The owner and user 4321 may read. The mode shows the list's mask as if the group could too.
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(file, ACCESS_LIST, access)
    except (AttributeError, OSError):
        pytest.skip("no access lists here")
    save(file)
    assert os.getxattr(file, ACCESS_LIST) == access
