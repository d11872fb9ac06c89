import pytest
import torch
from torch.testing import assert_close

from fsdet.detectors.faster_rcnn.head_expansion import expand_predictor
from helpers import build_tiny_model


@pytest.mark.parametrize("cosine", [True, False])
def test_expansion_preserves_base_and_background_outputs(cosine):
    base, features = build_tiny_model(["a", "b"], cosine=cosine).head, torch.rand(5, 64)
    expanded = expand_predictor(base, ["n"], 0, cosine=True, convert_base=False)
    assert expanded.classes == ("a", "b", "n")
    assert expanded.cosine.tolist() == [cosine, cosine, True, cosine]
    assert_close(expanded.predict_logits(features)[:, [0, 1, 3]], base.predict_logits(features))
    assert_close(expanded.predict_deltas(features)[:, :2], base.predict_deltas(features))
