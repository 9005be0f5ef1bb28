"""What the simulator's C library exports."""

import ctypes

_library = ctypes.PyDLL(None)

set_dry_run = _library.simgpu_set_dry_run
kernel_fault = _library.simgpu_kernel_fault
has_captures = ctypes.PYFUNCTYPE(ctypes.c_bool)(("simgpu_has_captures", _library))
enqueue = _library.simgpu_enqueue
host_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("simgpu_host_address", _library))
any_card_has_kernel = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_char_p)(
    ("simgpu_any_card_has_kernel", _library)
)
bytes_to_card = ctypes.c_uint64.in_dll(_library, "simgpu_bytes_to_card")
bytes_to_host = ctypes.c_uint64.in_dll(_library, "simgpu_bytes_to_host")
