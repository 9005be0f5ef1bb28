/* Matrix products on card memory, by the BLAS inside torch's CPU library. Half types are summed in float. */
#include "products.h"

#include <dlfcn.h>
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef void Gemm(const char *, const char *, const int *m, const int *n, const int *k, const void *alpha, const void *a,
                  const int *, const void *b, const int *, const void *beta, void *c, const int *);

static const struct { size_t size; int sum_type; const char *gemm; } TYPES[] = {
    [FLOAT] = {4, FLOAT, "sgemm_"},
    [DOUBLE] = {8, DOUBLE, "dgemm_"},
    [COMPLEX_FLOAT] = {8, COMPLEX_FLOAT, "cgemm_"},
    [COMPLEX_DOUBLE] = {16, COMPLEX_DOUBLE, "zgemm_"},
    [HALF] = {2, FLOAT},
    [BFLOAT] = {2, FLOAT},
};

static bool is_known(int type) { return (size_t)type < sizeof TYPES / sizeof *TYPES && TYPES[type].size; }

static Gemm *gemm_for(int sum_type) {
    static void *library;
    if (!library) library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return library ? dlsym(library, TYPES[sum_type].gemm) : NULL;
}

bool can_multiply(void) { return machine()->has_cublas && card_at(current_device) && gemm_for(FLOAT); }

Matrix blas_matrix(const void *data, int type, int operation, int64_t rows, int64_t columns, int64_t leading,
                   int64_t batch_step) {
    bool is_flipped = operation != AS_IS, is_complex = type == COMPLEX_FLOAT || type == COMPLEX_DOUBLE;
    if (leading < (is_flipped ? columns : rows)) data = NULL;
    return (Matrix){data, type, rows, columns, is_flipped ? leading : 1, is_flipped ? 1 : leading, batch_step,
                    is_complex && operation == ADJOINT};
}

/* ---- Elements ---- */

static char *element(const Matrix *matrix, int64_t row, int64_t column) {
    return (char *)matrix->data + (row * matrix->row_step + column * matrix->column_step) * TYPES[matrix->type].size;
}

static void load(void *to, const void *from, int type) {
    if (type == HALF) *(float *)to = _cvtsh_ss(*(const uint16_t *)from);
    else if (type == BFLOAT) memcpy(to, (uint16_t[]){0, *(const uint16_t *)from}, sizeof(float));
    else memcpy(to, from, TYPES[type].size);
}

static void store(void *to, const void *from, int type) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    uint32_t to_nearest_even = 0x7fff + (bits >> 16 & 1);
    if (type == HALF) *(uint16_t *)to = _cvtss_sh(*(const float *)from, _MM_FROUND_TO_NEAREST_INT);
    else if (type == BFLOAT) *(uint16_t *)to = isnan(*(const float *)from) ? 0x7fff : (bits + to_nearest_even) >> 16;
    else memcpy(to, from, TYPES[type].size);
}

static double load_real(const void *from, int type) {
    union { float narrow; double wide; } value;
    load(&value, from, type);
    return type == DOUBLE ? value.wide : value.narrow;
}

/* ---- Dense copies, by columns and in the type of the sums, of what BLAS cannot take as it lies ---- */

static Matrix dense_like(const Matrix *matrix) {
    int type = TYPES[matrix->type].sum_type;
    void *data = calloc(matrix->rows * matrix->columns + 1, TYPES[type].size);
    return (Matrix){data, type, matrix->rows, matrix->columns, 1, matrix->rows ?: 1};
}

static void gather(const Matrix *to, const Matrix *from) {
    for (int64_t column = 0; column < to->columns; column++)
        for (int64_t row = 0; row < to->rows; row++) {
            char *value = element(to, row, column);
            load(value, element(from, row, column), from->type);
            if (from->is_conjugated) value[TYPES[to->type].size - 1] ^= 0x80; /* the sign of the imaginary part */
        }
}

/* BLAS's letter for this layout, or 0. */
static char operation_of(const Matrix *matrix) {
    if (TYPES[matrix->type].sum_type != matrix->type || !matrix->rows || !matrix->columns) return 0;
    if (matrix->row_step == 1 && matrix->column_step >= matrix->rows && !matrix->is_conjugated) return 'N';
    if (matrix->column_step == 1 && matrix->row_step >= matrix->columns) return matrix->is_conjugated ? 'C' : 'T';
    return 0;
}

static Matrix as_operand(const Matrix *matrix) {
    if (operation_of(matrix)) return *matrix;
    Matrix copy = dense_like(matrix);
    gather(&copy, matrix);
    return copy;
}

/* ---- The product ---- */

static void apply_epilogue(const Product *product, const Matrix *sums) {
    for (int64_t column = 0; column < sums->columns; column++)
        for (int64_t row = 0; row < sums->rows; row++) {
            void *sum = element(sums, row, column);
            double x = load_real(sum, sums->type);
            if (product->epilogue & BIAS) x += load_real(element(&product->bias, row, 0), product->bias.type);
            if (product->epilogue & RELU && x < 0) x = 0;
            if (product->epilogue & GELU) x *= (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
            if (sums->type == DOUBLE) *(double *)sum = x;
            else *(float *)sum = x;
        }
}

static void multiply_one(const Product *product, const void *alpha, const void *beta) {
    const Matrix *out = &product->out;
    Matrix a = as_operand(&product->a), b = as_operand(&product->b);
    Matrix sums = operation_of(out) == 'N' ? *out : dense_like(out);
    if (product->c.data && product->c.data != sums.data) gather(&sums, &product->c);
    char a_operation = operation_of(&a) ?: 'N', b_operation = operation_of(&b) ?: 'N';
    int m = out->rows, n = out->columns, k = a.columns, sums_leading = sums.column_step;
    int a_leading = a_operation == 'N' ? a.column_step : a.row_step;
    int b_leading = b_operation == 'N' ? b.column_step : b.row_step;
    gemm_for(sums.type)(&a_operation, &b_operation, &m, &n, &k, alpha, a.data, &a_leading, b.data, &b_leading, beta,
                        (void *)sums.data, &sums_leading);
    if (product->epilogue > NO_EPILOGUE) apply_epilogue(product, &sums);
    if (sums.data != out->data) {
        for (int64_t column = 0; column < n; column++)
            for (int64_t row = 0; row < m; row++) store(element(out, row, column), element(&sums, row, column), out->type);
        free((void *)sums.data);
    }
    if (a.data != product->a.data) free((void *)a.data);
    if (b.data != product->b.data) free((void *)b.data);
}

/* Points the matrix at the host's view of its bytes, which must all lie in one allocation that this card can reach. */
static int locate(Matrix *matrix, int64_t batch) {
    if (!matrix->rows || !matrix->columns) return OK;
    if (!matrix->data || matrix->row_step < 0 || matrix->column_step < 0) return BLAS_INVALID_VALUE;
    size_t size = TYPES[matrix->type].size;
    const char *end = element(matrix, matrix->rows - 1, matrix->columns - 1) + ((batch - 1) * matrix->batch_step + 1) * size;
    Allocation found;
    if (!simgpu_find_allocation(matrix->data, &found) || end > found.base + found.size) return BLAS_EXECUTION_FAILED;
    if (found.device >= 0 && found.device != current_device) return BLAS_EXECUTION_FAILED;
    matrix->data = found.host + ((const char *)matrix->data - found.base);
    return OK;
}

static bool has_supported_types(const Product *product) {
    int input = product->a.type, output = product->out.type;
    if (!is_known(input) || product->b.type != input || product->c.type != output) return false;
    if (product->epilogue > NO_EPILOGUE && (input == COMPLEX_FLOAT || input == COMPLEX_DOUBLE)) return false;
    if (product->epilogue & BIAS && product->bias.type != output) return false;
    return output == input || output == TYPES[input].sum_type;
}

int multiply(Product product) {
    if (is_dry_run || !can_multiply()) return BLAS_NOT_INITIALIZED;
    if (simgpu_has_captures()) return BLAS_NOT_SUPPORTED;
    if (!has_supported_types(&product) || product.epilogue & ~(NO_EPILOGUE | RELU | BIAS | GELU)) return BLAS_NOT_SUPPORTED;
    if (product.out.rows < 0 || product.out.columns < 0 || product.a.columns < 0 || product.batch < 0) return BLAS_INVALID_VALUE;
    if (!product.out.rows || !product.out.columns || !product.batch) return OK;

    double alpha[2] = {0}, beta[2] = {0}; /* room for any type */
    int scalar_type = product.has_half_scalars ? HALF : TYPES[product.a.type].sum_type;
    load(alpha, product.has_scalars_on_card ? simgpu_host_address(product.alpha) : product.alpha, scalar_type);
    load(beta, product.has_scalars_on_card ? simgpu_host_address(product.beta) : product.beta, scalar_type);
    if (!memcmp(beta, (double[2]){0}, sizeof beta)) product.c = (Matrix){0};

    Matrix *matrices[] = {&product.a, &product.b, &product.c, &product.bias, &product.out};
    enum { COUNT = sizeof matrices / sizeof *matrices };
    for (int i = 0; i < COUNT - product.has_out_on_host; i++) {
        int status = locate(matrices[i], product.batch);
        if (status != OK) return status;
    }
    log_event("launch", "cublas", product.name, &(Image){0}, OK);
    for (int64_t index = 0; index < product.batch; index++) {
        multiply_one(&product, alpha, beta);
        for (int i = 0; i < COUNT; i++)
            matrices[i]->data = (const char *)matrices[i]->data + matrices[i]->batch_step * TYPES[matrices[i]->type].size;
    }
    return OK;
}
