defaults:
  - model: r101_c4
  - recipe: novel
  - _self_

fold: 1
shots: 5
