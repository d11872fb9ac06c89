name: fsdet
dependencies:
  - python=3.14
  - cuda-version=12.9
  - detectron2=0.6=cuda129py314*_20
  - pytorch=2.15.*=cuda129*
  - torchvision=*=cuda129*
