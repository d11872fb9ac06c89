"""Scores as published by others, in percent. fsdet measured none of them.

† marks values from another paper's table. None stands for a K without a published value.
"""

# Novel AP50 on VOC2007 test: one tuple per split (1 to 3), by VOC_SHOTS.
VOC_SHOTS = (1, 2, 3, 5, 10)
VOC_SCORES = {
    "TFA cosine, 30 seeds": (
        (25.3, 36.4, 42.1, 47.9, 52.9),
        (18.3, 27.5, 30.9, 34.1, 39.5),
        (17.9, 27.2, 34.3, 40.8, 45.6),
    ),
    "TFA cosine, seed 0": (
        (39.8, 36.1, 44.7, 55.7, 56.0),
        (23.5, 26.9, 34.1, 35.1, 39.1),
        (30.8, 34.8, 42.8, 49.5, 49.8),
    ),
    "DeFRCN G-FSOD, 10 seeds": (
        (43.8, 57.5, 61.4, 65.3, 67.0),
        (31.5, 40.9, 45.6, 50.1, 52.9),
        (38.2, 50.9, 54.1, 59.2, 61.9),
    ),
    "MFDC, seed 0 †": (
        (63.4, 66.3, 67.7, 69.4, 68.1),
        (42.1, 46.5, 53.4, 55.3, 53.8),
        (56.1, 58.3, 59.0, 62.2, 63.7),
    ),
    "DE-ViT, DINOv2-S †": (
        (47.5, 64.5, 57.0, 68.5, 67.3),
        (43.1, 34.1, 49.7, 56.7, 60.8),
        (52.5, 62.1, 60.7, 61.4, 64.5),
    ),
    "DE-ViT, DINOv2-B †": (
        (56.9, 61.8, 68.0, 73.9, 72.8),
        (45.3, 47.3, 58.2, 59.8, 60.6),
        (58.6, 62.3, 62.7, 64.6, 67.8),
    ),
    "No-Time-To-Train †": (
        (70.8, 72.3, 73.3, 77.2, 79.1),
        (54.5, 67.0, 76.3, 75.9, 78.2),
        (61.1, 67.9, 71.3, 70.8, 72.6),
    ),
    "FSOD-VFM": (
        (77.5, 82.3, 83.0, 85.8, 85.8),
        (64.8, 68.0, 77.4, 79.5, 81.6),
        (65.3, 75.1, 78.7, 78.2, 79.3),
    ),
}
VOC_NOTE = (
    "Quoted rows are other experiments: base training on VOC2007 and VOC2012 or none, and all "
    "4,952 test images. They use no validation labels, so compare them with the last "
    "checkpoint. No-Time-To-Train and FSOD-VFM sample different shots and evaluate with "
    "pycocotools. † marks values taken from another paper's table."
)

ScoresByMethod = dict[str, dict[str, tuple[float | None, ...]]]  # method, measure, then K

COCO_SHOTS = (1, 2, 3, 5, 10, 30)
COCO_SCORES: ScoresByMethod = {
    "TFA cosine, 10 seeds": {
        "nAP": (1.9, 3.9, 5.1, 7.0, 9.1, 12.1),
        "nAP75": (1.7, 3.6, 4.8, 6.5, 8.8, 12.0),
        "bAP": (31.9, 31.9, 32.0, 32.3, 32.4, 34.2),
    },
    "TFA cosine, seed 0": {
        "nAP": (3.4, 4.6, 6.6, 8.3, 10.0, 13.7),
        "nAP75": (3.8, 4.8, 6.5, 8.0, 9.3, 13.4),
        "bAP": (34.1, 34.7, 34.7, 34.7, 35.0, 35.8),
    },
    "DeFRCN FSOD": {"nAP": (9.3, 12.9, 14.8, 16.1, 18.5, 22.6)},
    "DeFRCN G-FSOD": {
        "nAP": (4.8, 8.5, 10.7, 13.6, 16.8, 21.2),
        "bAP †": (30.4, 31.4, 32.1, 32.6, 34.0, 34.8),
    },
    "DCFS FSOD": {"nAP": (8.1, 12.1, 14.4, 16.6, 19.5, 22.7)},
    "DCFS G-FSOD": {
        "nAP": (6.2, 10.4, 12.9, 15.7, 18.3, 21.9),
        "bAP": (34.4, 34.7, 34.9, 35.0, 35.7, 35.8),
    },
    "No-Time-To-Train, 10 seeds": {"nAP": (None, None, None, None, 35.9, 37.0)},
    "FSOD-VFM, DINOv2-B": {"nAP": (None, None, None, None, 42.4, 43.7)},
    "FSOD-VFM, C-RADIOv4-H": {"nAP": (None, None, None, None, 46.3, 47.8)},
}
COCO_NOTE = (
    "Quoted rows are other experiments. TFA, DeFRCN and DCFS train a ResNet-101 detector on the "
    "base classes of COCO 2014, fine-tune on the published shots and test on the 5,000 images of "
    "5k.json. They use no validation labels, so compare them with the last checkpoint. An FSOD "
    "row detects only the 20 novel classes; TFA and G-FSOD detect all 80. No-Time-To-Train and "
    "FSOD-VFM have no base stage. † marks values taken from another paper's table."
)

CDFSOD_SETS = {"artaxor", "clipart1k", "dior", "fish", "neudet", "uodd"}
CDFSOD_SHOTS = (1, 5, 10)
CDFSOD_MEAN_SCORES: ScoresByMethod = {
    "CD-ViTO †": {"nAP": (13.9, 26.1, 29.6)},
    "FSOD-VFM, DINOv2-L": {"nAP": (25.3, 31.3, 31.6)},
    "FT-FSOD": {"nAP": (34.9, 45.0, 47.9)},
}
CDFSOD_SET_SCORES: dict[str, ScoresByMethod] = {
    "fish": {"CD-ViTO †": {"nAP": (None, None, 22.3)}},
    "neudet": {"CD-ViTO †": {"nAP": (None, None, 12.8)}},
    "uodd": {"CD-ViTO †": {"nAP": (None, None, 7.0)}},
}
CDFSOD_NOTE = (
    "Quoted rows are other experiments, on CD-FSOD's published test sets and its one shot file "
    "for each K. CD-ViTO starts from a detector that was trained on COCO. † marks values taken "
    "from another paper's table."
)
CDFSOD_MEAN_NOTE = "FT-FSOD's configs select checkpoints on the test set."

RF100VL_SET_COUNT = 100
RF100VL_SHOTS = (10,)
RF100VL_MEAN_SCORES: ScoresByMethod = {
    "Grounding DINO †": {"nAP": (33.7,)},
    "SAM 3 †": {"nAP": (36.5,)},
    "FT-FSOD": {"nAP": (41.9,)},
}
RF100VL_NOTE = (
    "Quoted rows are other experiments: means over RF100-VL's 100 sets with the given 10 shots. "
    "The benchmark allows any pretraining except on the target set, and its maxDets may differ. "
    "† marks values that are quoted second-hand, from rf-detr's repository."
)

PLOTTED_METHODS = {
    *("TFA cosine, 30 seeds", "DeFRCN G-FSOD, 10 seeds"),
    *("TFA cosine, 10 seeds", "DeFRCN G-FSOD"),
    *("CD-ViTO †", "FT-FSOD"),
}
