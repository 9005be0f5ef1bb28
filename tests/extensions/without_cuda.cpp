// What a build that found no toolkit makes of a function for all devices.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

TORCH_LIBRARY(without_cuda, m) {
    m.def("squared", [](at::Tensor values) {
        TORCH_CHECK(!values.is_cuda(), "Not compiled with CUDA support");
        return values.mul(values);
    });
}
