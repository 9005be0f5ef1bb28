"""The architecture of a card from its PCI device ID. NVIDIA gives each chip a block of them.

The blocks up to Ada are those of the PCI ID Repository of April 2023, and Blackwell's are from NVIDIA/gpu-admin-tools.
"""

_BLOCKS = (
    (0x1340, 0x13BF, 50),  # GM108, GM107
    (0x13C0, 0x143F, 52),  # GM204, GM206
    (0x15C0, 0x15FF, 60),  # GP100
    (0x17C0, 0x17FF, 52),  # GM200
    (0x1B00, 0x1D7F, 61),  # GP102 to GP108
    (0x1D80, 0x1DFF, 70),  # GV100
    (0x1E00, 0x1FFF, 75),  # TU102 to TU117
    (0x2080, 0x20FF, 80),  # GA100
    (0x2180, 0x21FF, 75),  # TU116
    (0x2200, 0x227F, 86),  # GA102
    (0x2300, 0x237F, 90),  # GH100
    (0x2400, 0x25FF, 86),  # GA103 to GA107
    (0x2680, 0x28FF, 89),  # AD102 to AD107
    (0x2900, 0x29FF, 100),  # GB100, GB102
    (0x2B80, 0x2C7F, 120),  # GB202, GB203
    (0x2D00, 0x2DFF, 120),  # GB206, GB207
    (0x2F00, 0x2F7F, 120),  # GB205
)


def arch_of(device_id: int) -> int | None:
    return next((arch for first, last, arch in _BLOCKS if first <= device_id <= last), None)
