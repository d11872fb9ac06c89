# fsdet's dependencies beside detectron2. docker/cuda.yml or docker/cpu.yml pins the builds.
name: fsdet
channels:
  - conda-forge
dependencies:
  - python>=3.12,<3.15
  - detectron2=0.6
  - pytorch>=2.10,<2.16
  - filelock=4.2.0
  - hydra-core=1.3.7
  - jinja2=3.1.6
  - matplotlib-base=3.11.2
  - numpy=2.5
  - omegaconf=2.3.1
  - pillow=12.3.0
  - pycocotools=2.0.11
  - pyyaml=6.0.3
  - tensorboard=2.20.0
  - pip
  - pip:
      - huggingface-hub==2.10.0
      - onnx==1.24.0
      - onnxscript==0.7.2
      - opencv-python-headless==5.1.0.95
      - pillow-heif==1.8.0  # later releases need Pillow 13
      - rich==15.0.0
      - safetensors==0.8.0
      - scipy==1.18.1
      - submitit==1.5.4
