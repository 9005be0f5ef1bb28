/* The products of cuBLAS and cuBLASLt, placed in front of the real libraries. Without --cublas no handle is made. */
#include "products.h"

#include <stdlib.h>
#include <string.h>

/* ---- Handles ---- */

/* The real library, which serves every function that is not defined here, finds zeros and reports NOT_INITIALIZED. */
typedef struct {
    char as_the_library_sees_it[1 << 16];
    int has_scalars_on_card, math_mode;
} Handle;

API int cublasCreate_v2(Handle **handle) {
    if (!can_multiply()) return BLAS_NOT_INITIALIZED;
    *handle = calloc(1, sizeof **handle);
    return OK;
}

API int cublasDestroy_v2(Handle *handle) { free(handle); return OK; }
API int cublasGetPointerMode_v2(const Handle *handle, int *mode) { *mode = handle->has_scalars_on_card; return OK; }
API int cublasSetPointerMode_v2(Handle *handle, int mode) { handle->has_scalars_on_card = mode; return OK; }
API int cublasGetMathMode(const Handle *handle, int *mode) { *mode = handle->math_mode; return OK; }
API int cublasSetMathMode(Handle *handle, int mode) { handle->math_mode = mode; return OK; }
NO_OP(cublasSetStream_v2)
NO_OP(cublasSetWorkspace_v2)
NO_OP(cublasSetSmCountTarget)

/* ---- Products ---- */

static int run(const Handle *handle, const char *name, Matrix a, Matrix b, Matrix c, const void *alpha, const void *beta,
               int batch, int compute_type) {
    if (!handle) return BLAS_NOT_INITIALIZED;
    return multiply((Product){name, a, b, c, c, .batch = batch, .alpha = alpha, .beta = beta,
                              .has_half_scalars = compute_type == COMPUTE_HALF || compute_type == HALF,
                              .has_scalars_on_card = handle->has_scalars_on_card});
}

API int cublasGemmStridedBatchedEx(Handle *handle, int a_op, int b_op, int m, int n, int k, const void *alpha,
                                   const void *a, int a_type, int lda, int64_t a_step,
                                   const void *b, int b_type, int ldb, int64_t b_step, const void *beta,
                                   void *c, int c_type, int ldc, int64_t c_step, int batch, int compute_type) {
    return run(handle, "gemm", blas_matrix(a, a_type, a_op, m, k, lda, a_step), blas_matrix(b, b_type, b_op, k, n, ldb, b_step),
               blas_matrix(c, c_type, AS_IS, m, n, ldc, c_step), alpha, beta, batch, compute_type);
}

API int cublasGemmEx(Handle *handle, int a_op, int b_op, int m, int n, int k, const void *alpha,
                     const void *a, int a_type, int lda, const void *b, int b_type, int ldb, const void *beta,
                     void *c, int c_type, int ldc, int compute_type) {
    return cublasGemmStridedBatchedEx(handle, a_op, b_op, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta,
                                      c, c_type, ldc, 0, 1, compute_type);
}

API int cublasSgemmEx(Handle *handle, int a_op, int b_op, int m, int n, int k, const void *alpha,
                      const void *a, int a_type, int lda, const void *b, int b_type, int ldb, const void *beta,
                      void *c, int c_type, int ldc) {
    return cublasGemmEx(handle, a_op, b_op, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, COMPUTE_FLOAT);
}

static Matrix column(const void *data, int type, int length, int step) { return (Matrix){data, type, length, 1, step, length}; }

static int gemv(Handle *handle, int type, int op, int m, int n, const void *alpha, const void *a, int lda,
                const void *x, int x_step, const void *beta, void *y, int y_step) {
    int rows = op == AS_IS ? m : n, columns = op == AS_IS ? n : m;
    if (!x_step || !y_step) return BLAS_INVALID_VALUE;
    if (!columns) return OK; /* unlike gemm, it then leaves y unscaled */
    return run(handle, "gemv", blas_matrix(a, type, op, rows, columns, lda, 0), column(x, type, columns, x_step),
               column(y, type, rows, y_step), alpha, beta, 1, type);
}

static int dot(Handle *handle, int type, bool conjugates, int n, const void *x, int x_step, const void *y, int y_step,
               void *result) {
    if (!handle) return BLAS_NOT_INITIALIZED;
    static const double wide_one[2] = {1}, zero[2];
    static const float one[2] = {1};
    Matrix row = {x, type, 1, n, 1, x_step, .is_conjugated = conjugates}, out = column(result, type, 1, 1);
    return multiply((Product){"dot", row, column(y, type, n, y_step), out, out, .batch = 1, .beta = zero,
                              .alpha = type == DOUBLE || type == COMPLEX_DOUBLE ? (const void *)wide_one : one,
                              .has_out_on_host = !handle->has_scalars_on_card});
}

API int cublasDotEx(Handle *handle, int n, const void *x, int x_type, int x_step, const void *y, int y_type, int y_step,
                    void *result, int result_type) {
    if (y_type != x_type || result_type != x_type) return BLAS_NOT_SUPPORTED;
    return dot(handle, x_type, false, n, x, x_step, y, y_step, result);
}

#define PRODUCTS(letter, type)                                                                                          \
    API int cublas##letter##gemmStridedBatched(Handle *handle, int a_op, int b_op, int m, int n, int k,                 \
            const void *alpha, const void *a, int lda, int64_t a_step, const void *b, int ldb, int64_t b_step,          \
            const void *beta, void *c, int ldc, int64_t c_step, int batch) {                                            \
        return cublasGemmStridedBatchedEx(handle, a_op, b_op, m, n, k, alpha, a, type, lda, a_step, b, type, ldb,       \
                                          b_step, beta, c, type, ldc, c_step, batch, type);                             \
    }                                                                                                                   \
    API int cublas##letter##gemm_v2(Handle *handle, int a_op, int b_op, int m, int n, int k, const void *alpha,         \
            const void *a, int lda, const void *b, int ldb, const void *beta, void *c, int ldc) {                       \
        return cublasGemmEx(handle, a_op, b_op, m, n, k, alpha, a, type, lda, b, type, ldb, beta, c, type, ldc, type);  \
    }                                                                                                                   \
    API int cublas##letter##gemv_v2(Handle *handle, int op, int m, int n, const void *alpha, const void *a, int lda,    \
            const void *x, int x_step, const void *beta, void *y, int y_step) {                                         \
        return gemv(handle, type, op, m, n, alpha, a, lda, x, x_step, beta, y, y_step);                                 \
    }

#define DOT(name, type, conjugates)                                                                                     \
    API int name(Handle *handle, int n, const void *x, int x_step, const void *y, int y_step, void *result) {           \
        return dot(handle, type, conjugates, n, x, x_step, y, y_step, result);                                          \
    }

PRODUCTS(S, FLOAT)
PRODUCTS(D, DOUBLE)
PRODUCTS(C, COMPLEX_FLOAT)
PRODUCTS(Z, COMPLEX_DOUBLE)
DOT(cublasSdot_v2, FLOAT, false)
DOT(cublasDdot_v2, DOUBLE, false)
DOT(cublasCdotu_v2, COMPLEX_FLOAT, false)
DOT(cublasCdotc_v2, COMPLEX_FLOAT, true)
DOT(cublasZdotu_v2, COMPLEX_DOUBLE, false)
DOT(cublasZdotc_v2, COMPLEX_DOUBLE, true)

/* ---- cuBLASLt: each of its descriptors is a table of attributes ---- */

enum { ATTRIBUTES = 64 };
typedef struct { int64_t value[ATTRIBUTES]; } Descriptor;
enum { LAYOUT_TYPE, LAYOUT_ORDER, LAYOUT_ROWS, LAYOUT_COLUMNS, LAYOUT_LEADING, LAYOUT_BATCH, LAYOUT_BATCH_STEP };
enum { COMPUTE_TYPE, SCALE_TYPE, POINTER_MODE, A_OPERATION, B_OPERATION, EPILOGUE = 7, BIAS_POINTER, BIAS_BATCH_STEP = 10 };

static int create(Descriptor **out, Descriptor initial) {
    *out = malloc(sizeof initial);
    **out = initial;
    return OK;
}

static int set(Descriptor *descriptor, unsigned attribute, const void *value, size_t size) {
    if (attribute >= ATTRIBUTES || size > sizeof *descriptor->value) return BLAS_NOT_SUPPORTED;
    descriptor->value[attribute] = 0;
    memcpy(&descriptor->value[attribute], value, size);
    return OK;
}

#define DESCRIPTOR(name)                                                                                                \
    API int cublasLt##name##Destroy(Descriptor *descriptor) { free(descriptor); return OK; }                            \
    API int cublasLt##name##SetAttribute(Descriptor *descriptor, unsigned attribute, const void *value, size_t size) {  \
        return set(descriptor, attribute, value, size);                                                                 \
    }

DESCRIPTOR(MatmulDesc)
DESCRIPTOR(MatmulPreference)
DESCRIPTOR(MatrixLayout)

API int cublasLtMatmulPreferenceCreate(Descriptor **out) { return create(out, (Descriptor){0}); }

API int cublasLtMatmulDescCreate(Descriptor **out, int compute_type, int scale_type) {
    return create(out, (Descriptor){{compute_type, scale_type, [EPILOGUE] = NO_EPILOGUE}});
}

API int cublasLtMatrixLayoutCreate(Descriptor **out, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    return create(out, (Descriptor){{type, 0, rows, columns, leading, 1}});
}

typedef struct { uint64_t algorithm[8], workspace; int status; float waves; int reserved[4]; } Heuristic;

API int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *out, void *preference,
                                       int wanted, Heuristic *results, int *count) {
    if (!can_multiply()) return BLAS_NOT_INITIALIZED;
    *results = (Heuristic){.waves = 1};
    *count = 1;
    return OK;
}

static Matrix described(const void *data, const Descriptor *layout, int operation) {
    const int64_t *value = layout->value;
    int64_t rows = value[operation ? LAYOUT_COLUMNS : LAYOUT_ROWS], columns = value[operation ? LAYOUT_ROWS : LAYOUT_COLUMNS];
    return blas_matrix(data, value[LAYOUT_TYPE], operation, rows, columns, value[LAYOUT_LEADING], value[LAYOUT_BATCH_STEP]);
}

API int cublasLtMatmul(void *handle, const Descriptor *descriptor, const void *alpha, const void *a, const Descriptor *a_layout,
                       const void *b, const Descriptor *b_layout, const void *beta, const void *c, const Descriptor *c_layout,
                       void *out, const Descriptor *out_layout) {
    const int64_t *value = descriptor->value;
    const Descriptor *layouts[] = {a_layout, b_layout, c_layout, out_layout};
    for (int i = 0; i < 4; i++)
        if (layouts[i]->value[LAYOUT_ORDER] || value[POINTER_MODE] > 1) return BLAS_NOT_SUPPORTED;
    Product product = {"ltmatmul", described(a, a_layout, value[A_OPERATION]), described(b, b_layout, value[B_OPERATION]),
                       described(c, c_layout, AS_IS), described(out, out_layout, AS_IS),
                       .batch = out_layout->value[LAYOUT_BATCH], .alpha = alpha, .beta = beta, .epilogue = value[EPILOGUE],
                       .has_half_scalars = value[SCALE_TYPE] == HALF, .has_scalars_on_card = value[POINTER_MODE]};
    int64_t m = product.out.rows, n = product.out.columns;
    if (product.a.rows != m || product.a.columns != product.b.rows || product.b.columns != n) return BLAS_INVALID_VALUE;
    if (product.c.rows != m || product.c.columns != n) return BLAS_INVALID_VALUE;
    if (product.epilogue & BIAS)
        product.bias = blas_matrix((void *)value[BIAS_POINTER], product.out.type, AS_IS, m, 1, m, value[BIAS_BATCH_STEP]);
    return multiply(product);
}
