"""NVIDIA's own nvcc, as wheels."""

from tests.support.overlays import overlay


def nvcc_wheels():
    return overlay("nvidia-cuda-nvcc==13.2.86", "nvidia-nvvm==13.2.86", "nvidia-cuda-crt==13.2.86", "ninja==1.13.0")
