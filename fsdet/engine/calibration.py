"""Building a score calibration, such as DeFRCN's PCB, from the shots, and applying it."""

from collections.abc import Sequence

import torch

from fsdet.data.image_io import read_image
from fsdet.data.shots import Shot
from fsdet.engine.runtime import Runtime
from fsdet.modeling.interfaces import ScoreCalibration
from fsdet.ops.conv_bn import cache_fused_weights
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample, to_box_array
from fsdet.utils.progress import track


@torch.no_grad()
def set_prototypes(calibration: ScoreCalibration, shots: Sequence[Shot], runtime: Runtime) -> None:
    """Set each class prototype of `calibration` to the mean embedding of its `shots`."""
    with cache_fused_weights(calibration, runtime.dtype):
        for class_index, class_name in enumerate(calibration.classes):
            features = []
            for shot in shots:
                if shot.label == class_name:
                    image = read_image(shot.sample.path)
                    box = to_box_array(shot.box)
                    features.append(calibration.embed_boxes(image, box, runtime.dtype))
            if features:  # a given K-shot file may lack a class
                calibration.prototypes[class_index] = torch.cat(features).mean(dim=0)


@torch.no_grad()
def calibrate_detections(
    calibration: ScoreCalibration,
    detections: Sequence[Sequence[Detections]],
    samples: Sequence[Sample],
    runtime: Runtime,
) -> list[list[Detections]]:
    """Return `detections` with calibrated scores, indexed by model and then by sample.

    All models share one forward pass of `calibration` on each of `samples`.
    """
    indices = runtime.get_shard(range(len(samples)))
    per_image = []
    with cache_fused_weights(calibration, runtime.dtype):
        for index in track(indices, "Calibrating", len(indices)):
            image = read_image(samples[index].path)
            image_detections = [model_detections[index] for model_detections in detections]
            per_image.append(calibration(image, image_detections, runtime.dtype))
    per_model = zip(*runtime.gather(per_image), strict=True)
    return [list(model_detections) for model_detections in per_model]
