"""Inputs that exceed a limit, and fuzzing with randomly corrupted files."""

import json
import os
import pickle
import re
import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdet.config.loader import load_config
from fsdet.data.detection_files import read_detections
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_image
from fsdet.data.shots import read_shots
from fsdet.modeling.legacy_checkpoint import read_tensors
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import save_model
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header
from fsdet.utils.io import MAX_FILE_BYTES
from helpers import (
    REPOSITORY,
    build_tiny_model,
    create_noise_image,
    format_annotation_xml,
    format_object_xml,
    write_pair,
)

XML = format_annotation_xml(format_object_xml("cat", (5, 5, 30, 30)))
ENTITIES = '<!ENTITY e0 "cat">' + "".join(
    f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12)
)
ENTITY_BOMB = f"<!DOCTYPE annotation [{ENTITIES}]><annotation a='&e11;'/>"
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1},' * 10}]\n" for n in range(1, 12)
)
# The time limit is in CPU seconds, so it does not depend on the load of the machine.
RESOURCE_LIMITED_MAIN = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from fsdet.cli.main import main
sys.exit(main())
"""


def build_empty_png(width, height):
    """Return a PNG that declares `width` × `height` pixels and contains no pixel data."""
    header_chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (header_chunk, b"IDAT"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


# Each case has a file name, a factory of the file's content or size, and the expected message.
OVERSIZED_INPUTS = {
    "entities": ("a.xml", lambda: ENTITY_BOMB.encode(), "declares an entity"),
    "entities in UTF-16": ("a.xml", lambda: ENTITY_BOMB.encode("utf-16"), "declares an entity"),
    "nested XML": ("a.xml", lambda: b"<annotation>" + b"<a>" * 10**7, "nested over 500"),
    "large XML": ("a.xml", lambda: 40 * 2**20, "limit of 32 MiB"),
    "nested JSON": ("coco.json", lambda: b'{"images":' + b"[" * 10**6, "not valid JSON"),
    "large JSON": ("coco.json", lambda: MAX_FILE_BYTES + 1, "limit of 1024 MiB"),
    "pixels": ("a.jpg", lambda: build_empty_png(60_000, 60_000), "too many pixels"),
    "large detections": ("../detections.json", lambda: MAX_FILE_BYTES + 1, "limit of 1024 MiB"),
    "nested detections": ("../detections.json", lambda: b"[" * 10**6, "not valid JSON"),
    "aliases": ("../config.yaml", lambda: ALIAS_BOMB.encode(), "over 100,000 values"),
    "nested config": ("../config.yaml", lambda: b"a: " + b"[" * 10**4, "nested too deep"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's RLIMIT_DATA")
@pytest.mark.parametrize("case", OVERSIZED_INPUTS)
def test_oversized_input_is_rejected_within_resource_limits(tmp_path, case):
    name, make_content, expected_message = OVERSIZED_INPUTS[case]
    data = tmp_path / "data"
    write_pair(data, "a", XML)
    (tmp_path / "detections.json").write_text("[]")
    content = make_content()
    with (data / name).open("wb") as file:
        if isinstance(content, int):
            file.truncate(content)
        else:
            file.write(content)
    if name.endswith(".yaml"):
        arguments = ["train", "--config-file", data / name]
    else:
        arguments = ["evaluate", data, tmp_path / "detections.json"]
    thread_limits = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # threads reserve memory
    process = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_MAIN, *arguments],
        cwd=REPOSITORY,
        env=os.environ | thread_limits,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert expected_message in process.stderr and "Traceback" not in process.stderr


BOX = {"image": "a.jpg", "label": "cat", "box": [4, 4, 30, 30]}
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 60, "height": 40}],
    "categories": [{"id": 1, "name": "cat"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [4, 4, 26, 26], "iscrowd": 0}],
}
CVAT = """<annotations><image name="a.jpg" width="60" height="40">
<box label="cat" xtl="4" ytl="4" xbr="30" ybr="30" rotation="0"/></image></annotations>"""
TEXT_FILES = {
    "a.xml": XML,
    "cvat.xml": CVAT,
    "coco.json": json.dumps(COCO),
    "a.txt": "0 0.2833 0.425 0.4333 0.65\n",
    "data.yaml": "names: {0: cat}\ntrain: .\n",
    "detections.json": json.dumps([BOX | {"score": 0.5}]),
    "results.json": json.dumps(
        [COCO["annotations"][0] | {"image_id": "a", "category_id": "cat", "score": 0.5}]
    ),
    "comp4_det_test_cat.txt": "a 0.5 5 5 30 30\n",
    "shots.json": json.dumps(add_header("shots", {"shots": [BOX]})),
    "config.yml": "fold: 2\nfinetune: {steps: 20}\ndata: {years: [2007]}\n",
}
TOKENS = [b"", b"null", b"[]", b"{}", b'""', b"-1", b"1e999", b"NaN", b"9" * 400, b"\0", b"\xff"]
EDITS = st.lists(
    st.tuples(st.integers(0, 10**4), st.sampled_from(TOKENS) | st.binary(max_size=2)),
    min_size=1,
    max_size=2,
)


def apply_edits(content, edits):
    """Each of `edits` replaces one token: a word, a number, a quoted string or a character."""
    tokens = re.findall(rb'"[^"]*"|[\w.]+|.', content, re.DOTALL)
    for index, token in edits:
        tokens[index % len(tokens)] = token
    return b"".join(tokens)


def read_text_file(path):
    if path.suffix == ".yml":
        return load_config(path)
    dataset = read_dataset(path.parent)
    if path.name == "shots.json":
        return read_shots(path, dataset.samples, ["cat"], 1)
    if path.name in ("detections.json", "results.json", "comp4_det_test_cat.txt"):
        return read_detections(path, dataset)
    return dataset.samples


@pytest.mark.parametrize("name", TEXT_FILES)
def test_corrupted_text_file_is_read_or_raises_user_error(tmp_path, name):
    write_pair(tmp_path, "a", XML)
    (tmp_path / "a.txt").write_text(TEXT_FILES["a.txt"])
    (tmp_path / "data.yaml").write_text(TEXT_FILES["data.yaml"])
    path = tmp_path / name
    path.write_text(TEXT_FILES[name])
    assert read_text_file(path)

    @settings(max_examples=int(os.environ.get("FUZZ", 20 if path.suffix == ".yml" else 150)))
    @given(EDITS)
    def read_corrupted_file(edits):
        path.write_bytes(apply_edits(TEXT_FILES[name].encode(), edits))
        with suppress(UserError):
            read_text_file(path)

    read_corrupted_file()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "suffix", ["jpg", "png", "tif", "webp", "gif", "bmp", "pkl", "safetensors"]
)
def test_corrupted_image_or_model_is_read_or_raises_user_error(tmp_path, suffix):
    path = tmp_path / f"file.{suffix}"
    if suffix == "safetensors":
        save_model(path, build_tiny_model(["cat"], width=2), {})
    elif suffix == "pkl":
        path.write_bytes(pickle.dumps({"model": {"w": np.ones(3, np.float32)}}))
    else:
        create_noise_image(size=(8, 8)).save(path)
    reader = {"safetensors": load_model, "pkl": read_tensors}.get(suffix, read_image)
    content = path.read_bytes()
    assert reader(path)

    @settings(max_examples=int(os.environ.get("FUZZ", 60)))
    @given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), min_size=1, max_size=3))
    def read_corrupted_file(edits):
        corrupted = bytearray(content)
        for index, value in edits:
            corrupted[index % len(content)] = value
        path.write_bytes(corrupted)
        with suppress(UserError):
            reader(path)

    read_corrupted_file()
