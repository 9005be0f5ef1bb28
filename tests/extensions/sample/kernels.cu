#include <cstdio>
#include <cuda_runtime.h>

__global__ void scale_kernel(float *values, float factor) { values[threadIdx.x] *= factor; }

// As some extensions do, it prints a failure and goes on.
void launch_scale(float *values, int count, float factor) {
    scale_kernel<<<1, count>>>(values, factor);
    if (cudaError_t status = cudaGetLastError()) printf("error in scale: %s\n", cudaGetErrorString(status));
}
