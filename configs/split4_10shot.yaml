defaults:
  - model: r101_c4
  - recipe: novel
  - _self_

fold: 4
shots: 10
