"""Faster R-CNN with a feature extractor that detectron2 builds."""
