"""The executor's refusal."""


class NotExecutable(Exception):
    """The launch cannot be reproduced with torch ops. Nothing has been written."""

    def __init__(self, reason: str, kernel: str = "") -> None:
        super().__init__(reason, kernel)
        self.reason = reason
        self.kernel = kernel

    def __str__(self) -> str:
        subject = f"Triton kernel {self.kernel}" if self.kernel else "The Triton kernel"
        return (
            f"{subject} cannot run as torch ops because of {self.reason}. "
            "Give it a fallback of your own with gpuguard.register_fallback(kernel, function)."
        )
