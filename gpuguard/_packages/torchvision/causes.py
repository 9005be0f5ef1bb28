"""What torchvision prints when its compiled part does not load."""

from gpuguard._diagnosis.catalogue.entries import ErrorPattern, Weight

PATTERNS = (
    ErrorPattern(
        "extension-abi-mismatch", "Couldn't load custom C++ ops", "'_OpNamespace' 'image' object has no attribute"
    ),
    ErrorPattern(
        "extension-abi-mismatch",
        "Failed to load image Python extension: {PATH}: undefined symbol",
        weight=Weight.WARNING,
    ),
)
