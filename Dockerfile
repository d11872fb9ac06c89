# pypi has the latest libraries. cuda and cpu have detectron2, which only conda-forge builds.
# CUDA's libraries are in the image, and the host brings only its driver.
ARG VARIANT=pypi

FROM python:3.15-slim AS pypi
WORKDIR /fsdet
COPY pyproject.toml ./
# The dependencies get a layer of their own, which a change to the source does not rebuild.
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && python -m pip install --no-cache-dir --requirement requirements.txt \
    && rm requirements.txt

FROM mambaorg/micromamba:2.9.0 AS conda
ARG VARIANT
# The last stage drops root again.
# hadolint ignore=DL3002
USER 0
WORKDIR /fsdet
ENV PATH=$MAMBA_ROOT_PREFIX/bin:$PATH
COPY environment.yml ./
COPY docker docker
# A build sees no GPU, so the solver is told of one.
RUN CONDA_OVERRIDE_CUDA=12.9 PIP_NO_CACHE_DIR=1 micromamba install --yes --quiet --name base \
        --file environment.yml --file "docker/$VARIANT.yml" \
    && rm -rf "$MAMBA_ROOT_PREFIX/pkgs" \
    && python -c "import detectron2.modeling"

FROM conda AS cuda

FROM conda AS cpu

# hadolint ignore=DL3006
FROM $VARIANT
WORKDIR /fsdet
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY tools tools
COPY fsdet fsdet
RUN python -m pip install --no-cache-dir --no-deps . \
    && python -c "import fsdet.experiments.run" \
    && mkdir -m 777 datasets checkpoints

# `docker run --user` may give any user, with no name and no home. Downloads outlive the container.
ENV USER=fsdet MPLCONFIGDIR=/tmp/matplotlib
ENV TORCH_HOME=checkpoints/.cache/torch HF_HOME=checkpoints/.cache/huggingface
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/fsdet/datasets", "/fsdet/checkpoints"]
# micromamba's mambauser. In the other base image it is a user with no name.
USER 57439
ENTRYPOINT []
CMD ["fsdet", "--help"]
