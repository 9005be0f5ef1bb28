/* The one matrix product behind every entry point of cuBLAS and cuBLASLt. */
#ifndef SIMGPU_PRODUCTS_H
#define SIMGPU_PRODUCTS_H

#include "sim.h"

/* cublasStatus_t, cudaDataType, cublasComputeType_t, cublasOperation_t and the bits of cublasLtEpilogue_t. */
enum { BLAS_NOT_INITIALIZED = 1, BLAS_INVALID_VALUE = 7, BLAS_EXECUTION_FAILED = 13, BLAS_NOT_SUPPORTED = 15 };
enum { FLOAT = 0, DOUBLE = 1, HALF = 2, COMPLEX_FLOAT = 4, COMPLEX_DOUBLE = 5, BFLOAT = 14 };
enum { COMPUTE_HALF = 64, COMPUTE_FLOAT = 68 };
enum { AS_IS, TRANSPOSED, ADJOINT };
enum { NO_EPILOGUE = 1, RELU = 2, BIAS = 4, GELU = 32 };

typedef struct {
    const void *data;
    int type;
    int64_t rows, columns;
    int64_t row_step, column_step, batch_step; /* in elements */
    bool is_conjugated;
} Matrix;

/* out = epilogue(alpha a b + beta c), for each of a batch. */
typedef struct {
    const char *name;
    Matrix a, b, c, out, bias;
    int64_t batch;
    const void *alpha, *beta; /* of the type that the sums have */
    bool has_half_scalars, has_scalars_on_card, has_out_on_host;
    int epilogue;
} Product;

/* An operand in BLAS's terms, by its shape after the operation. Its data is NULL if `leading` is too small. */
Matrix blas_matrix(const void *data, int type, int operation, int64_t rows, int64_t columns, int64_t leading,
                   int64_t batch_step);
bool can_multiply(void);
int multiply(Product product);

#endif
