name: fsdet
dependencies:
  - python=3.12
  - detectron2=0.6=cpu_py312hb2e3543_17
  - pytorch=2.10.0=cpu_mkl*
  - torchvision=0.25.0=cpu*
