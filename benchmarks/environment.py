"""Print the GPUs, the driver and the library versions that a GPU report depends on."""

import importlib.metadata
import os
import platform
import shutil
import subprocess

import torch

PACKAGES = ("torch", "torchvision", "triton", "detectron2")


def main() -> None:
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} CPU cores")
    for package in PACKAGES:
        distributions = importlib.metadata.distributions(name=package)
        versions = [distribution.version for distribution in distributions]
        print(package, versions[0] if versions else "is not installed")
    print(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
    print("Compiled for:", *torch.cuda.get_arch_list(), flush=True)
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,memory.total,memory.used,driver_version,compute_cap"
        subprocess.run(["nvidia-smi", query, "--format=csv"], check=True)


if __name__ == "__main__":
    main()
