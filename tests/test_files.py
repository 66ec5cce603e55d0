import os
import stat

import pytest

from ipusim import Error
from ipusim.files import write_csv


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_csv(path, ["n"], [[1]])
        assert (reader.read(), path.is_fifo()) == (b"n\r\n1\r\n", True)


def test_a_link_to_an_open_file_is_written_through(tmp_path):
    with (tmp_path / "redirected").open("wb") as file:
        write_csv(f"/dev/fd/{file.fileno()}", ["n"], [[1]])
    assert (tmp_path / "redirected").read_bytes() == b"n\r\n1\r\n"


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "table.csv").touch(0o600)
    write_csv(path, ["n"], [[1]])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_replaced(tmp_path, exists):
    (target := tmp_path / "runs" / "7.csv").parent.mkdir()
    if exists:
        target.write_text("earlier")
    (link := tmp_path / "latest.csv").symlink_to("runs/7.csv")
    write_csv(link, ["n"], [[1]])
    assert (link.is_symlink(), target.read_bytes()) == (True, b"n\r\n1\r\n")


def test_a_link_to_itself_is_refused(tmp_path):
    (link := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(Error, match="symbolic links"):
        write_csv(link, ["n"], [[1]])
