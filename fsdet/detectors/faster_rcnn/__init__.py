"""Faster R-CNN C4, with the additions of TFA and DeFRCN. Start reading at `model.py`."""
