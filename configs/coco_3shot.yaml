defaults:
  - model: r101_c4
  - recipe: novel
  - _self_

benchmark: coco
folds: coco
metric: coco
shot_source: auto
shots: 3
