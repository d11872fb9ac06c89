# RF100-VL-FSOD: `dataset=` names a set in `data.root`, and a sweep without it runs all.
defaults:
  - model: dinov2_small_refined
  - recipe: novel  # or the default of the model's detector
  - _self_

benchmark: rf100vl
metric: coco
shot_source: published
shots: 10
