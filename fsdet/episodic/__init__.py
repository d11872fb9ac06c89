"""N-way K-shot episodes, and classification and segmentation on PASCAL-5i."""

from fsdet.episodic.dataset import Pascal5i
from fsdet.episodic.evaluation import evaluate
from fsdet.episodic.methods import Classifier, Segmenter
from fsdet.episodic.sampling import EpisodeSampler

__all__ = ["Classifier", "EpisodeSampler", "Pascal5i", "Segmenter", "evaluate"]
