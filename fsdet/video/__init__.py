"""Cross-domain few-shot action recognition, after Markham et al. (arXiv 2406.01073)."""

from fsdet.video.domains import distance
from fsdet.video.evaluation import evaluate
from fsdet.video.training import train

__all__ = ["distance", "evaluate", "train"]
