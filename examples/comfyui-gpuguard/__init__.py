"""A custom node that turns the guard on. Copy this folder into ComfyUI's `custom_nodes`."""

import gpuguard  # noqa: F401

NODE_CLASS_MAPPINGS = {}
