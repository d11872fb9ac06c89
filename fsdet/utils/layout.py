"""The names of the files and directories that commands write."""

MODEL_FILE = "model.safetensors"
REPORT = "report.html"
THUMBNAILS = "thumbnails"

# Runs and sweeps, under `output_dir`
RESULTS = "results.json"
DIAGNOSTICS = "diagnostics.json"
HALF_SHOTS, HALF_SHOT_CHECK = "half_shots", "check.json"
SHARED = "shared"  # what several runs need
SWEEPS, SWEEP = "sweeps", "sweep.json"
STUDY = "study.json"  # of video
OVERVIEW = "overview"  # a subdirectory, since the user's directory may hold a table.tex already
CACHE = "cache"
DATA_CHECKS = "data_checks"  # in the cache directory

# `predict`
DETECTIONS, DRAWINGS = "detections.json", "drawn"
PREDICTED_LABELS = {
    "coco": "coco.json",
    "yolo": "yolo",
    "cvat": "cvat.zip",
    "label-studio": "label_studio.json",
}
LABELED_IMAGES, REVIEW_LIST, LABEL_STUDIO_CONFIG = (
    "labeled_images",
    "review.txt",
    "label_studio.xml",
)
MANIFEST = ".fsdet-outputs.json"

# `fit`
FIT = "fit.json"

# In a data set's root: one line that results repeat, such as how its split was made
DATA_NOTE = "fsdet_note.txt"
