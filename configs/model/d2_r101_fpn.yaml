# The detector of TFA (Wang et al., 2020), built by detectron2.
name: d2_r101_fpn
engine: detectron2
pyramid: true
depth: 101
pretrained: msra/R-101
train_candidates: 2000  # on each level
train_proposals: 1000
test_candidates: 1000
