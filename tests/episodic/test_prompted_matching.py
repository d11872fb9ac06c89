"""The method sam2: its prompts, its selection of masks, and its command."""

from types import SimpleNamespace

import pytest
import torch

from fsdet.episodic import evaluate
from fsdet.episodic.dense_matching import LOGIT_SCALE, DenseMatching
from fsdet.episodic.prompted_matching import PromptedMatching, find_component_boxes, select_masks
from fsdet.modeling.segmenter import MaskProposals
from fsdet.modeling.serialization import read_stored


def draw_rectangle(x1, y1, x2, y2, side=8):
    mask = torch.zeros(side, side, dtype=torch.bool)
    mask[y1:y2, x1:x2] = True
    return mask


def test_boxes_enclose_components_in_order_of_area():
    scores = (draw_rectangle(0, 0, 1, 3) | draw_rectangle(3, 4, 8, 6)).float()
    scores[0, 7] = 0.9  # too small to be a prompt
    assert (8 * find_component_boxes(scores)).tolist() == [[3, 4, 8, 6], [0, 0, 1, 3]]
    assert len(find_component_boxes(0.1 * scores)) == 2


def test_selection_takes_whole_objects_and_no_background():
    first, second = draw_rectangle(0, 0, 4, 4), draw_rectangle(6, 6, 8, 8)
    part, scene = draw_rectangle(0, 0, 2, 4), draw_rectangle(0, 0, 8, 8)
    margins = (first | second).float() - 0.45
    assert select_masks(torch.stack([part, scene, second, first]), margins) == [3, 2]
    assert select_masks(scene[None], margins) == []


def test_masks_replace_scores_and_overlaps_go_to_the_higher_score(monkeypatch):
    left, right = draw_rectangle(0, 0, 6, 8), draw_rectangle(2, 0, 8, 8)
    class_scores = [draw_rectangle(0, 1, 4, 7), draw_rectangle(4, 1, 8, 7)]
    dense_logits = LOGIT_SCALE * torch.stack([0 * left, *class_scores], dim=2).float()
    monkeypatch.setattr(DenseMatching, "forward", lambda *_: dense_logits)

    def propose_masks(embedding, boxes=None, points=None):
        count = len(points if boxes is None else boxes)
        logits = torch.stack([left, right]).float() - 0.5
        return MaskProposals(logits.expand(count, -1, -1, -1), torch.ones(count, 2))

    segmenter = SimpleNamespace(propose_masks=propose_masks)
    method = PromptedMatching(4, segmenter, SimpleNamespace(read_batch=list)).eval()
    prediction = method([], SimpleNamespace(path=None)).argmax(dim=2)
    assert prediction[3].tolist() == [1, 1, 1, 1, 2, 2, 2, 2]
    assert prediction[0, 0] == 1 and prediction[7, 7] == 2


@pytest.mark.transformers
def test_sam2_evaluates_and_trains_only_the_adapter(voc_root, tiny_options, tiny_sam2, tmp_path):
    options = tiny_options | {"segmenter": tiny_sam2, "out": tmp_path, "fold": 0, "episodes": 4}
    result = evaluate(voc_root, "sam2", **options | {"ways": 2, "train_steps": 1})
    assert result["protocol"]["segmenter"] == tiny_sam2.name and 0 < result["mIoU"] <= 100
    (checkpoint,) = tmp_path.rglob("*.safetensors")
    names = read_stored(checkpoint, "method").groups["weights"]
    assert names and all(name.startswith("adapter.") for name in names)
