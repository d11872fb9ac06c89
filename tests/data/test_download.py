import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from torchvision.datasets.voc import DATASET_YEAR_DICT

from fsdet.data import download


def build_tar(*names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in self.server.files:
            return self.send_error(404)
        range_header = self.headers.get("Range") if self.server.supports_ranges else None
        start = int(range_header[len("bytes=") : -1]) if range_header else 0
        self.server.requests.append((self.path, start))
        body = self.server.files[self.path][start:]
        self.send_response(206 if range_header else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.max_body_bytes])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.files = {}
    server.requests = []
    server.max_body_bytes = None
    server.supports_ranges = True

    def publish_archives(*extra_names):
        archives = []
        for archive in download.ARCHIVES:
            content = build_tar(
                f"VOCdevkit/VOC{archive.year}/ImageSets/Main/{archive.split}.txt", *extra_names
            )
            server.files[f"/voc{archive.year}/{archive.name}"] = content
            archives.append(replace(archive, md5=hashlib.md5(content).hexdigest()))
        monkeypatch.setattr(download, "ARCHIVES", archives)

    publish_archives()
    server.publish_archives = publish_archives
    mirror = f"http://127.0.0.1:{server.server_port}"
    server.arguments = ["download", "voc", "--to", tmp_path / "sets", "--mirror", mirror]
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_checksums_match_torchvision():
    expected = {
        entry["url"].rpartition("/")[2]: entry["md5"] for entry in DATASET_YEAR_DICT.values()
    }
    for archive in download.ARCHIVES:
        assert archive.md5 == expected[archive.name]


def test_each_archive_is_downloaded_once(fsdet, server, tmp_path):
    fsdet(*server.arguments)
    fsdet(*server.arguments)
    lists = sorted(f"{path.parts[-4]}/{path.stem}" for path in tmp_path.rglob("*.txt"))
    assert lists == ["VOC2007/test", "VOC2007/trainval", "VOC2012/trainval"]
    assert len(server.requests) == 3
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_is_resumed(fsdet, server, tmp_path, supports_ranges):
    server.max_body_bytes = 3000
    server.supports_ranges = supports_ranges
    assert "again to resume" in fsdet(*server.arguments, code=1).err
    server.max_body_bytes = None
    fsdet(*server.arguments)
    assert server.requests[1][1] == (2999 if supports_ranges else 0)
    assert (tmp_path / "sets/VOC2012").is_dir()


def test_mirror_without_year_directories_is_supported(fsdet, server, tmp_path):
    server.files = {
        f"/{path.rpartition('/')[2]}": content for path, content in server.files.items()
    }
    fsdet(*server.arguments)
    assert len(list(tmp_path.glob("sets/VOC*/ImageSets/Main/*.txt"))) == 3


def test_shot_lists_are_verified_and_written_atomically(fsdet, server, tmp_path, unpacked):
    lists = {path.name: path.read_bytes() for path in unpacked("vocsplit").glob("vocsplit/box_*")}
    arguments = ["download", "vocsplit", *server.arguments[2:]]
    server.files = {f"/{name}": b"000001.jpg" for name in lists}
    assert "does not match the published lists" in fsdet(*arguments, code=1).err
    assert not list(tmp_path.rglob("*.txt"))
    server.files = {f"/{name}": content for name, content in lists.items()}
    for _ in range(2):
        fsdet(*arguments)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("sets/vocsplit/*")} == lists
    assert len(server.requests) == 2 * len(lists) == 200


def test_checksum_mismatch_extracts_nothing(fsdet, server, tmp_path):
    server.files = dict.fromkeys(server.files, build_tar("VOCdevkit/VOC2007/other.txt"))
    assert "checksum" in fsdet(*server.arguments, code=1).err
    assert not list(tmp_path.rglob("*VOC*"))


def test_archive_cannot_write_outside_target_directory(fsdet, server, tmp_path):
    server.publish_archives("../../outside.txt")
    assert "outside" in fsdet(*server.arguments, code=1).err
    assert not (tmp_path / "outside.txt").exists()


def test_existing_directory_is_not_overwritten(fsdet, server, tmp_path):
    (tmp_path / "sets/VOC2007").mkdir(parents=True)
    assert "Move it away" in fsdet(*server.arguments, code=1).err
    assert server.requests == []


def build_zip(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, b"content" * 100)
    return buffer.getvalue()


@pytest.fixture
def coco_server(server):
    server.arguments[1] = "coco"
    server.files = {}
    for year in (2014, 2017):
        splits = (f"train{year}", f"val{year}")
        server.files |= {f"/zips/{split}.zip": build_zip(f"{split}/1.jpg") for split in splits}
        kinds = ("instances", "captions")
        names = [f"annotations/{kind}_{split}.json" for kind in kinds for split in splits]
        server.files[f"/annotations/annotations_trainval{year}.zip"] = build_zip(*names)
    return server


def list_downloads(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(root).as_posix() for path in paths}


def list_coco_files(year):
    patterns = ("coco/{}/1.jpg", "coco/annotations/instances_{}.json")
    return {pattern.format(f"{split}{year}") for pattern in patterns for split in ("train", "val")}


@pytest.mark.parametrize("is_flat", [False, True])
def test_coco_years_are_downloaded_once(fsdet, coco_server, tmp_path, is_flat):
    if is_flat:
        files = coco_server.files.items()
        coco_server.files = {f"/{path.rpartition('/')[2]}": content for path, content in files}
    assert "cocosplit" in fsdet(*coco_server.arguments).err
    assert list_downloads(tmp_path / "sets") == list_coco_files(2014)
    for year in (2014, 2017, 2017):
        fsdet(*coco_server.arguments, "--year", year)
    assert list_downloads(tmp_path / "sets") == list_coco_files(2014) | list_coco_files(2017)
    assert len(coco_server.requests) == 6
    assert "2014 or 2017" in fsdet(*coco_server.arguments, "--year", 2007, code=1).err


def test_interrupted_coco_download_is_resumed(fsdet, coco_server, tmp_path):
    coco_server.max_body_bytes = 1000
    assert "again to resume" in fsdet(*coco_server.arguments, code=1).err
    coco_server.max_body_bytes = None
    fsdet(*coco_server.arguments)
    assert coco_server.requests[1][1] == 999
    assert list_downloads(tmp_path / "sets") == list_coco_files(2014)


def test_supplied_coco_archive_is_used_and_kept(fsdet, coco_server, tmp_path):
    (tmp_path / "sets/coco/val2014").mkdir(parents=True)
    (tmp_path / "sets/val2014.zip").write_bytes(coco_server.files.pop("/zips/val2014.zip"))
    fsdet(*coco_server.arguments)
    assert list_downloads(tmp_path / "sets") == list_coco_files(2014) | {"val2014.zip"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"damaged".join(build_zip("val2014/0.jpg", "val2014/1.jpg").rsplit(b"content", 1)), "CRC"),
        (build_zip("val2014/1.jpg", "val2014/../../../../outside.jpg"), "outside the target"),
        (build_zip("other/1.jpg"), "contains no val2014"),
        (b"<html>", "not a zip file"),
    ],
    ids=["crc", "outside", "other", "html"],
)
def test_invalid_coco_archive_extracts_nothing(fsdet, coco_server, tmp_path, content, message):
    valid_files = dict(coco_server.files)
    coco_server.files["/zips/val2014.zip"] = content
    assert message in fsdet(*coco_server.arguments, code=1).err
    assert not list(tmp_path.rglob("*.jpg"))
    coco_server.files = valid_files
    fsdet(*coco_server.arguments)
    assert list_downloads(tmp_path / "sets") == list_coco_files(2014)
