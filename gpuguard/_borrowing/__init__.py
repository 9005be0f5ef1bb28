"""Borrowed kernels: an operator whose CUDA kernel cannot run gets its CPU kernel, with copies.

Tensors stay real CUDA tensors, so places, aliasing, autograd and autocast remain torch's own. `loan.Loan` serves any
operator of any namespace, and `aten.serve_all` serves all of torch's. Only `state` may be imported without torch.
"""
