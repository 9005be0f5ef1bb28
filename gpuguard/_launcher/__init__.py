"""Triton's two C modules, made of ctypes calls into the driver, so that compiled kernels run with no C compiler.

Triton's Python goes on as it is, and so still expands descriptors and allocates scratch memory. What differs between
releases is read from the C source that Triton wanted to build.
"""

# The Tritons whose launchers the tests compare with ours. Another is served if its source is recognised.
FIRST_TRITON, LAST_TRITON = (3, 1), (3, 9)
FIRST_DRIVER = (11, 8)  # the CUDA release that brought cuLaunchKernelEx
