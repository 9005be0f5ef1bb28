"""The executor's refusal."""

from __future__ import annotations


class NotExecutable(Exception):
    """The launch cannot be reproduced with torch ops. Nothing has been written."""

    def __init__(self, obstacle: str, kernel: str = "") -> None:
        super().__init__(obstacle, kernel)
        self.obstacle = obstacle
        self.kernel = kernel

    def __str__(self) -> str:
        subject = f"Triton kernel {self.kernel}" if self.kernel else "The Triton kernel"
        return (
            f"{subject} cannot run as torch ops because of {self.obstacle}. "
            "Give it a twin with gpuguard.register_fallback(kernel, function)."
        )
