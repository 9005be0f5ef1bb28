// Each way in which an extension offers a kernel.
#include <ATen/core/Tensor.h>
#include <Python.h>
#include <torch/library.h>

void launch_scale(float *values, int count, float factor);

at::Tensor scale_cuda(at::Tensor values, double factor) {
    launch_scale(values.data_ptr<float>(), values.numel(), factor);
    return values;
}
at::Tensor scale_cpu(at::Tensor values, double factor) { return values.mul_(factor); }
at::Tensor scaled_cuda(const at::Tensor &values, double factor) { return scale_cuda(values.clone(), factor); }
at::Tensor scaled_cpu(const at::Tensor &values, double factor) { return values.mul(factor); }

TORCH_LIBRARY(sample, m) {
    m.def("scaled(Tensor values, float factor) -> Tensor");
    m.def("only_on_cards(Tensor values, float factor) -> Tensor");
    m.def("careless", scaled_cuda);
    m.def("scale_anywhere", [](at::Tensor values, double factor) {
        return (values.is_cuda() ? scale_cuda : scale_cpu)(values, factor);
    });
}
TORCH_LIBRARY_IMPL(sample, CPU, m) { m.impl("scaled", scaled_cpu); }
TORCH_LIBRARY_IMPL(sample, CUDA, m) {
    m.impl("scaled", scaled_cuda);
    m.impl("only_on_cards", scaled_cuda);
}

static PyObject *launch(PyObject *, PyObject *) {
    launch_scale(nullptr, 1, 1);
    Py_RETURN_NONE;
}
static PyMethodDef functions[] = {{"launch", launch, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "sample", nullptr, 0, functions};
PyMODINIT_FUNC PyInit_sample() { return PyModule_Create(&definition); }
