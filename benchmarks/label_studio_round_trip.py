"""Correct `fsdet predict --labels` in a real Label Studio, and check that fsdet reads the result.

    python benchmarks/label_studio_round_trip.py MODEL IMAGES --label-studio EXECUTABLE --out DIR

Label Studio needs an environment of its own, with `pip install label-studio`. This starts it on
loopback, with a temporary database. DIR then holds a data set for `fsdet fit`.
"""

import argparse
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

import fsdet
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_image
from fsdet.structures.detections import DRAWING_THRESHOLD
from fsdet.utils.layout import LABEL_STUDIO_CONFIG, LABELED_IMAGES, PREDICTED_LABELS, REVIEW_LIST

STARTUP_TIMEOUT_SECONDS = 600
# Without these, Label Studio contacts its makers' servers.
OFFLINE_SETTINGS = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "FEATURE_FLAGS_OFFLINE": "true",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
}


@dataclass(frozen=True)
class Server:
    port: int
    token: str

    def send_request(self, path: str, content: Any = None) -> bytes:
        """GET `path`, or POST the JSON `content` to it, and return the response's body."""
        headers = {"Authorization": f"Token {self.token}", "Content-Type": "application/json"}
        body = None if content is None else json.dumps(content).encode()
        request = Request(f"http://127.0.0.1:{self.port}{path}", body, headers)
        with build_opener(ProxyHandler({})).open(request) as response:
            return bytes(response.read())


@contextmanager
def start_server(executable: Path, document_root: Path) -> Iterator[Server]:
    """Run the Label Studio at `executable`, which serves the files under `document_root`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener.getsockname()[1], secrets.token_hex(20))
    environment = os.environ | OFFLINE_SETTINGS
    environment["LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED"] = "true"
    environment["LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT"] = str(document_root)
    with tempfile.TemporaryDirectory() as directory:
        argv = [str(executable), "start", "--no-browser", "--data-dir", directory]
        argv += ["--internal-host", "127.0.0.1", "--port", str(server.port)]
        argv += ["--username", "user@example.com", "--password", secrets.token_hex()]
        argv += ["--user-token", server.token, "--enable-legacy-api-token"]
        with subprocess.Popen(argv, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until_ready(server, process)
                yield server
            finally:
                process.terminate()


def wait_until_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    """Return once `server` answers, or exit if its `process` ends or takes too long."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.send_request("/health")
            return
        except URLError:
            time.sleep(1)
    raise SystemExit("Label Studio did not start.")


def correct_labels(server: Server, directory: Path) -> bytes:
    """Import the tasks in `directory`, halve the width of each box, and return the export."""
    config = (directory / LABEL_STUDIO_CONFIG).read_text("utf-8")
    response = server.send_request("/api/projects", {"title": "fsdet", "label_config": config})
    project = json.loads(response)["id"]
    storage = {"project": project, "path": str(directory / LABELED_IMAGES), "title": "images"}
    server.send_request("/api/storages/localfiles/", storage)
    tasks = json.loads((directory / PREDICTED_LABELS["label-studio"]).read_bytes())
    response = server.send_request(f"/api/projects/{project}/import?return_task_ids=true", tasks)
    for task_id in json.loads(response)["task_ids"]:
        task = json.loads(server.send_request(f"/api/tasks/{task_id}/"))
        read_image(Path(task["data"]["image"]), server.send_request(task["data"]["image"]))
        annotation = {"result": task["predictions"][0]["result"]}
        for result in annotation["result"]:
            result["value"]["width"] /= 2
        server.send_request(f"/api/tasks/{task_id}/annotations/", annotation)
    return server.send_request(f"/api/projects/{project}/export?exportType=JSON")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--label-studio", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    directory, detector = arguments.out.resolve(), fsdet.Detector.load(arguments.model)
    predictions = detector.predict_all(arguments.images, out=directory, labels=["label-studio"])
    with start_server(arguments.label_studio, directory) as server:
        (directory / "export.json").write_bytes(correct_labels(server, directory))

    samples = {
        sample.path.relative_to(directory / LABELED_IMAGES).with_suffix(""): sample
        for sample in read_dataset(directory).samples
    }
    for name in (directory / REVIEW_LIST).read_text("utf-8").splitlines():
        expected = detector.apply_thresholds(predictions[name], None, DRAWING_THRESHOLD)
        expected.boxes[:, 2] = expected.boxes[:, ::2].mean(axis=1)
        sample = samples[Path(name).with_suffix("")]
        assert list(sample.labels) == list(expected.labels), name
        np.testing.assert_allclose(sample.boxes, expected.boxes, atol=0.01, err_msg=name)
    box_count = sum(len(sample.labels) for sample in samples.values())
    assert box_count, "the model detects nothing in these images"
    print(f"{len(samples)} images and {box_count} boxes came back as they were corrected.")


if __name__ == "__main__":
    main()
