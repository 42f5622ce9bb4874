"""Downloads, against a server on loopback."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from latentbench.data.downloads import Source, fetch, is_present
from latentbench.errors import Unavailable

GOOD = b"1 2\n3 4\n"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def tar(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


ARCHIVE = tar({"set/a.bin": GOOD, "set/b.bin": b"b", "set/unwanted.bin": b"c"})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = {"/wrong": b"<html>", "/cut": GOOD[:3], "/archive": ARCHIVE}.get(self.path, GOOD)
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Content-Length", str(len(GOOD if self.path == "/cut" else body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTBENCH_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "data"


def source(server, path):
    return Source(server.url + path, {"sysid/series.dat": sha256(GOOD)})


def test_a_file_is_downloaded_once_and_then_nothing_is_written(server, folder):
    wanted = source(server, "/good")
    assert not is_present(wanted) and not folder.exists()
    (path,) = fetch(wanted)
    stamps = {each: each.stat().st_mtime_ns for each in (folder, *folder.rglob("*"))}
    assert fetch(wanted) == [path] and path.read_bytes() == GOOD
    assert server.requests == ["/good"]
    assert stamps == {each: each.stat().st_mtime_ns for each in (folder, path.parent, path)}


@pytest.mark.parametrize(
    ("path", "cause"), [("/wrong", "wrong sha256"), ("/cut", "connection failed"), ("/gone", "404")]
)
def test_a_bad_download_leaves_nothing_and_names_the_remedy(server, folder, path, cause):
    with pytest.raises(Unavailable, match=cause) as refusal:
        fetch(source(server, path))
    assert server.url + path in str(refusal.value)
    assert str(folder / "sysid" / "series.dat") in str(refusal.value)
    assert list(folder.iterdir()) == []


def test_a_damaged_file_is_never_used_and_is_replaced_only_by_a_good_one(server, folder):
    (path,) = fetch(source(server, "/good"))
    path.write_bytes(b"damaged")
    with pytest.raises(Unavailable, match=r"series\.dat has the wrong sha256"):
        fetch(source(server, "/gone"))
    assert path.read_bytes() == b"damaged"
    assert fetch(source(server, "/good"))[0].read_bytes() == GOOD


def test_a_folder_that_cannot_be_written_is_named(server, folder):
    folder.write_text("a file, which stops even the superuser")
    with pytest.raises(Unavailable, match="cannot be written"):
        fetch(source(server, "/good"))
    assert server.requests == []


def test_only_the_wanted_members_of_an_archive_are_kept(server, folder):
    members = {"set/a.bin": sha256(GOOD), "set/b.bin": sha256(b"b")}
    with pytest.raises(Unavailable, match="wrong sha256"):
        fetch(Source(f"{server.url}/archive", members, sha256(b"another archive")))
    assert list(folder.iterdir()) == []
    paths = fetch(Source(f"{server.url}/archive", members, sha256(ARCHIVE)))
    assert [path.read_bytes() for path in paths] == [GOOD, b"b"]
    assert {path for path in folder.rglob("*") if path.is_file()} == set(paths)
