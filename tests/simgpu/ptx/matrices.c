/* Tensor cores: matrices that are spread over the registers of a warp, and their products.
 *
 * In every layout but Volta's, a register holds eight rows of a matrix, and four neighbouring lanes share a row. */
#include "warp.h"

#include <math.h>

enum { MOST_ROWS = 16, COLUMNS = 8, MOST_DEPTH = 64, ROW_BYTES = 16 };
enum { D, A, B, C, SCALES_OF_A, PLACE_OF_A, SCALES_OF_B, PLACE_OF_B }; /* mma's operands; its types begin alike */

/* ---- Moving 8x8 matrices of 16-bit elements. Each of the first lanes gives the address of one row. ---- */

static uint16_t *cell(const Instruction *in, char **rows, int lane, int half) {
    int row = lane / 4, column = lane % 4 * 2 + half;
    return HAS(in, trans) ? (uint16_t *)rows[column] + row : (uint16_t *)rows[row] + column;
}

static void load_matrices(Warp *warp, const Instruction *in) {
    int count = in->operands[0].count;
    char *rows[LANES];
    locate_lanes(warp, in, low_bits(8 * count), 1, in->space, ROW_BYTES, READ, rows);
    for (int i = 0; i < count; i++) {
        uint64_t *to = element(warp, in, 0, i);
        EACH_LANE to[lane] = *cell(in, rows + 8 * i, lane, 0) | (uint32_t)*cell(in, rows + 8 * i, lane, 1) << 16;
    }
}

static void store_matrices(Warp *warp, const Instruction *in) {
    int count = in->operands[1].count;
    char *rows[LANES];
    locate_lanes(warp, in, low_bits(8 * count), 0, in->space, ROW_BYTES, WRITE, rows);
    for (int i = 0; i < count; i++)
        for (int half = 0; half < 2; half++) EACH_LANE *cell(in, rows + 8 * i, lane, half) = element(warp, in, 1, i)[lane] >> 16 * half;
}

static void transpose_matrix(Warp *warp, const Instruction *in) {
    const uint64_t *from = operand(warp, in, 1);
    Lanes result = {0};
    for (int half = 0; half < 2; half++) {
        EACH_LANE {
            int row = lane % 4 * 2 + half, column = lane / 4;
            result[lane] |= (from[row * 4 + column / 2] >> column % 2 * 16 & 0xFFFF) << 16 * half;
        }
    }
    write_active(warp, operand(warp, in, 0), result);
}

/* ---- Products. A sum is exact to double precision and rounded once, where a card truncates as it goes. ---- */

static int per_register(const Type *type) { return MAX(32 / type->bits, 1); }
static int element_count(const Instruction *in, int matrix) { return in->operands[matrix].count * per_register(in->types[matrix]); }

static void read_elements(Warp *warp, const Instruction *in, int matrix, int index, double *out) {
    const Type *type = in->types[matrix];
    int part = index % per_register(type);
    const uint64_t *bits = element(warp, in, matrix, index / per_register(type));
    if (type->kind == FLOAT) unpack_floats(in, type, part, bits, out);
    else EACH_LANE out[lane] = (int64_t)extend(bits[lane] >> part * type->bits, type);
}

static void write_result(Warp *warp, const Instruction *in, Floats *sums) {
    const Type *type = in->types[D];
    for (int i = 0; i < in->operands[D].count; i++) {
        Lanes bits = {0};
        if (type->kind == FLOAT)
            for (int part = 0; part < per_register(type); part++) pack_floats(in, type, part, sums[i * per_register(type) + part], bits);
        else EACH_LANE bits[lane] = (int64_t)(HAS(in, satfinite) ? MAX(MIN(sums[i][lane], INT32_MAX), INT32_MIN) : sums[i][lane]);
        write_active(warp, element(warp, in, D, i), bits);
    }
}

/* The operand after the scales is {first byte, choice of lanes}. Of the four lanes of a row, `group` hold scales. */
static double scale_at(Warp *warp, const Instruction *in, int scales, int lane, int group, int block) {
    int byte = element(warp, in, scales + 1, 0)[0] % 4 + block, holder = lane + element(warp, in, scales + 1, 1)[0] * group % 4;
    uint8_t code = operand(warp, in, scales)[holder] >> 8 * byte;
    return HAS(in, ue4m3) ? float_from_bits(code & 0x7F, type_named("e4m3")) : code == 0xFF ? NAN : ldexp(1, code - 127);
}

static void apply_scales(Warp *warp, const Instruction *in, double a[][MOST_DEPTH], double b[][COLUMNS], int depth) {
    int length = HAS(in, four_scales) ? 16 : 32;
    for (int first = 0; first < depth; first += length) {
        for (int row = 0; row < MOST_ROWS; row++) {
            double scale = scale_at(warp, in, SCALES_OF_A, row % 8 * 4 + row / 8, 2, first / length);
            for (int k = first; k < first + length; k++) a[row][k] *= scale;
        }
        for (int column = 0; column < COLUMNS; column++) {
            double scale = scale_at(warp, in, SCALES_OF_B, column * 4, 1, first / length);
            for (int k = first; k < first + length; k++) b[k][column] *= scale;
        }
    }
}

static void multiply(Warp *warp, const Instruction *in) {
    double a[MOST_ROWS][MOST_DEPTH], b[MOST_DEPTH][COLUMNS];
    Floats values, sums[4];
    int packed = per_register(in->types[A]), depth = 4 * element_count(in, B), halves = element_count(in, C) / 2;
    for (int i = 0; i < element_count(in, A); i++) {
        int number = i / packed, top = number % halves * 8, left = number / halves * 4 * packed + i % packed;
        read_elements(warp, in, A, i, values);
        EACH_LANE a[top + lane / 4][left + lane % 4 * packed] = values[lane];
    }
    for (int i = 0; i < element_count(in, B); i++) {
        int top = i / packed * 4 * packed + i % packed;
        read_elements(warp, in, B, i, values);
        EACH_LANE b[top + lane % 4 * packed][lane / 4] = values[lane];
    }
    if (HAS(in, block_scale)) apply_scales(warp, in, a, b, depth);
    for (int i = 0; i < 2 * halves; i++) read_elements(warp, in, C, i, sums[i]);
    for (int row = 0; row < 8 * halves; row++) {
        typedef double HalfRow __attribute__((vector_size(32), aligned(8)));
        HalfRow products[2] = {0};
        for (int k = 0; k < depth; k++)
            for (int side = 0; side < 2; side++) products[side] += a[row][k] * ((HalfRow *)b[k])[side];
        for (int column = 0; column < COLUMNS; column++)
            sums[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2] += products[column / 4][column % 4];
    }
    write_result(warp, in, sums);
}

/* Volta's instruction is four products of 8x4 by 4x8. Lanes 4n to 4n + 3, and those 16 further on, hold the nth. */
static void multiply_on_volta(Warp *warp, const Instruction *in) {
    double a[4][8][4], b[4][4][8], c[4][8][8];
    Floats from_a, from_b, sums[8];
    for (int i = 0; i < 4; i++) {
        read_elements(warp, in, A, i, from_a);
        read_elements(warp, in, B, i, from_b);
        EACH_LANE {
            int product = lane / 4 % 4, upper = lane / 16 * 4, own = lane % 4;
            *(HAS(in, a_by_column) ? &a[product][upper + i][own] : &a[product][upper + own][i]) = from_a[lane];
            *(HAS(in, b_by_row) ? &b[product][own][upper + i] : &b[product][i][upper + own]) = from_b[lane];
        }
    }
#define ROW(matrix) (lane / 16 * 4 + (in->types[matrix]->bits == 16 ? lane % 4 : (lane & 1) + (i & 2)))
#define COLUMN(matrix) (in->types[matrix]->bits == 16 ? i : (i & 5) + (lane & 2))
    for (int i = 0; i < 8; i++) {
        read_elements(warp, in, C, i, sums[i]);
        EACH_LANE c[lane / 4 % 4][ROW(C)][COLUMN(C)] = sums[i][lane];
    }
    for (int i = 0; i < 8; i++) {
        EACH_LANE {
            int product = lane / 4 % 4, row = ROW(D), column = COLUMN(D);
            sums[i][lane] = c[product][row][column];
            for (int k = 0; k < 4; k++) sums[i][lane] += a[product][row][k] * b[product][k][column];
        }
    }
    write_result(warp, in, sums);
}

const Operation MATRIX_OPERATIONS[] = {
    {"ldmatrix.m8n8.b16", ANY_TYPE, load_matrices, "sync aligned x1 x2 x4 trans shared shared::cta", COLLECTIVE},
    {"stmatrix.m8n8.b16", ANY_TYPE, store_matrices, "sync aligned x1 x2 x4 trans shared shared::cta", COLLECTIVE},
    {"movmatrix.m8n8.trans", ANY_TYPE, transpose_matrix, "sync aligned", COLLECTIVE},
    {"mma.m8n8k4.f16", ANY_TYPE, multiply_on_volta, "sync aligned row col", COLLECTIVE},
    {"mma", ANY_TYPE, multiply, "sync aligned row col satfinite m8n8k4 m8n8k16 m16n8k4 m16n8k8 m16n8k16 m16n8k32", COLLECTIVE},
    {"mma.m16n8k32", FLOATS, multiply, "sync aligned row col kind::f8f6f4 kind::mxf8f6f4 block_scale scale_vec::1X ue8m0", COLLECTIVE},
    {"mma.m16n8k64.e2m1.block_scale", FLOATS, multiply,
     "sync aligned row col kind::mxf4 kind::mxf4nvf4 scale_vec::2X scale_vec::4X ue8m0 ue4m3", COLLECTIVE},
    {0},
};
