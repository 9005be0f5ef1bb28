"""ComfyUI runs this before it imports torch."""

import gpuguard  # noqa: F401
