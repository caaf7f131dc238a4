"""Reads the GPU's memory use, including CUDA contexts and libraries."""

import subprocess


def read_used_mib() -> int:
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(command, text=True).split()[0])
