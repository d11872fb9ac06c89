import re

import pytest

from helpers import REPOSITORY


@pytest.mark.transformers  # it downloads DINOv2
def test_notebook_runs_on_voc_sample(shared, monkeypatch, tmp_path):
    import nbclient
    import nbformat

    monkeypatch.setenv("VOC", str(shared / "voc-sample"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    notebook = nbclient.execute(nbformat.read(REPOSITORY / "notebooks/episodes.ipynb", 4), tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    stdout = "".join(output.get("text", "") for output in outputs)
    values = re.findall(r"(?:Accuracy|mIoU): (\S+)", stdout)
    baseline_accuracy, miou, custom_accuracy = map(float, values)
    assert min(baseline_accuracy, custom_accuracy) > 80
    assert miou > 50
