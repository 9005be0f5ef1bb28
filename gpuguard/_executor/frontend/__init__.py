"""From a Triton kernel and its arguments to IR that is known to be executable."""
