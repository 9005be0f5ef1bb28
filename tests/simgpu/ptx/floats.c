/* Floating-point arithmetic. Every format is computed in double precision, which is wide enough that rounding once
 * more gives the correctly rounded result. The approximate instructions get that result too. */
#include "warp.h"

#include <fenv.h>
#include <float.h>
#include <immintrin.h>
#include <math.h>

typedef union { float value; uint32_t bits; } Single;
typedef union { double value; uint64_t bits; } Double;

static bool is_single(const Type *type) { return type->fraction_bits == 23; }
static bool is_half(const Type *type) { return type->bits == 16 && type->fraction_bits == 10; }

/* .ftz applies to f32, and to the other formats only in arithmetic of their own, not in conversions. */
static void flush_subnormals(const Instruction *in, const Type *type, double *values) {
    if (!HAS(in, ftz) || (in->types[1] && !is_single(type))) return;
    double least = type->bits == 64 ? DBL_MIN : is_half(type) ? 0x1p-14 : FLT_MIN;
    EACH_LANE values[lane] = fabs(values[lane]) < least ? copysign(0, values[lane]) : values[lane];
}

void unpack_floats(const Instruction *in, const Type *type, int part, const uint64_t *restrict bits, double *restrict out) {
    int shift = part * type->bits;
    if (type->bits == 64) {
        memcpy(out, bits, sizeof(Floats));
    } else if (type->exponent_bits == 8) { /* f32, and the formats that are its leading bits */
        uint32_t kept = ~low_bits(23 - type->fraction_bits), widening = 32 - type->bits;
        EACH_LANE out[lane] = (Single){.bits = (uint32_t)(bits[lane] >> shift) << widening & kept}.value;
    } else if (is_half(type)) {
        uint16_t halves[LANES];
        float singles[LANES];
        EACH_LANE halves[lane] = bits[lane] >> shift;
        for (int i = 0; i < LANES; i += 8) _mm256_storeu_ps(singles + i, _mm256_cvtph_ps(_mm_loadu_si128((void *)(halves + i))));
        EACH_LANE out[lane] = singles[lane];
    } else {
        EACH_LANE out[lane] = float_from_bits(bits[lane] >> shift, type);
    }
    flush_subnormals(in, type, out);
}

void pack_floats(const Instruction *in, const Type *type, int part, double *restrict values, uint64_t *restrict out) {
    int shift = part * type->bits;
    if (HAS(in, sat)) EACH_LANE values[lane] = values[lane] > 0 ? MIN(values[lane], 1) : 0;
    if (HAS(in, relu)) EACH_LANE values[lane] = values[lane] <= 0 ? 0 : values[lane];
    flush_subnormals(in, type, values);
    if (type->bits == 64) {
        memcpy(out, values, sizeof(Lanes));
    } else if (is_single(type)) {
        EACH_LANE {
            Single single = {values[lane]};
            out[lane] |= (uint64_t)(isnan(single.value) ? INT32_MAX : single.bits) << shift;
        }
    } else {
        EACH_LANE out[lane] |= float_to_bits(values[lane], type, in->rounding, HAS(in, satfinite)) << shift;
    }
}

void run_with_rounding(Warp *warp, const Instruction *in) {
    fesetround(in->rounding == TOWARD_ZERO ? FE_TOWARDZERO : in->rounding == DOWNWARD ? FE_DOWNWARD : FE_UPWARD);
    in->run_rounded(warp, in);
    fesetround(FE_TONEAREST);
}

typedef void Arithmetic(const Instruction *in, Floats *restrict sources, double *restrict out);

static void compute(Warp *warp, const Instruction *in, Arithmetic *arithmetic) {
    const Type *type = in->types[0];
    Lanes result = {0};
    Floats sources[3], values;
    for (int part = 0; part < type->parts; part++) {
        for (int i = 1; i < in->operand_count; i++) {
            bool is_narrow = in->types[1] && i < in->operand_count - 1; /* as in add.f32.f16 */
            unpack_floats(in, is_narrow ? in->types[1] : type, part, operand(warp, in, i), sources[i - 1]);
        }
        arithmetic(in, sources, values);
        pack_floats(in, type, part, values, result);
    }
    write_active(warp, operand(warp, in, 0), result);
}

/* Defines an operation by its value in one lane, from the sources A, B and C. */
#define A sources[0][lane]
#define B sources[1][lane]
#define C sources[2][lane]
#define LANEWISE(name, value) \
    static void name##_lanes(const Instruction *in, Floats *restrict sources, double *restrict out) { EACH_LANE out[lane] = (value); } \
    static void name(Warp *warp, const Instruction *in) { compute(warp, in, name##_lanes); }

/* A sum that is inexact gets an odd last bit, so that it cannot pass for a tie when it is rounded again. */
static inline double sum_rounded_to_odd(double a, double b) {
    Double sum = {a + b};
    double from_b = sum.value - a, error = (a - (sum.value - from_b)) + (b - from_b);
    uint64_t is_inexact = fabs(error) > 0, is_too_large = ((Double){error}.bits ^ sum.bits) >> 63;
    return (Double){.bits = (sum.bits - (is_inexact & is_too_large)) | is_inexact}.value;
}

static double extreme_of_two(const Instruction *in, double a, double b, bool wants_less) {
    if (isnan(a) || isnan(b)) return HAS(in, NaN) ? NAN : isnan(a) ? b : a;
    bool is_less = a < b || (a == b && signbit(a));
    return is_less == wants_less ? a : b;
}

static double extreme(const Instruction *in, Floats *sources, int lane, bool wants_less) {
    double result = HAS(in, abs) ? fabs(A) : A;
    for (int i = 1; i < in->operand_count - 1; i++)
        result = extreme_of_two(in, result, HAS(in, abs) ? fabs(sources[i][lane]) : sources[i][lane], wants_less);
    return HAS(in, xorsign) && !signbit(A) != !signbit(B) ? -result : result;
}

LANEWISE(add, A + B)
LANEWISE(subtract, A - B)
LANEWISE(multiply, A * B)
LANEWISE(fused_directly, fma(A, B, C))
LANEWISE(fused_to_nearest, sum_rounded_to_odd(A * B, C))
LANEWISE(divide, A / B)
LANEWISE(divide_roughly, fabs(B) > 0x1p126 ? A * copysign(0, B) : A / B) /* the reciprocal underflows */
LANEWISE(negate, -A)
LANEWISE(absolute, fabs(A))
LANEWISE(minimum, extreme(in, sources, lane, true))
LANEWISE(maximum, extreme(in, sources, lane, false))
LANEWISE(reciprocal, 1 / A)
LANEWISE(root, sqrt(A))
LANEWISE(reciprocal_root, 1 / sqrt(A))
LANEWISE(sine, sin(A))
LANEWISE(cosine, cos(A))
LANEWISE(logarithm, log2(A))
LANEWISE(power_of_two, exp2(A))
LANEWISE(hyperbolic_tangent, tanh(A))

static void fused(Warp *warp, const Instruction *in) {
    (in->types[0]->bits == 64 || in->rounding != NEAREST_EVEN ? fused_directly : fused_to_nearest)(warp, in);
}

#define ROUNDED "rn rz rm rp ftz sat"

const Operation FLOAT_OPERATIONS[] = {
    {"add", FLOATS, add, ROUNDED},
    {"sub", FLOATS, subtract, ROUNDED},
    {"mul", FLOATS, multiply, ROUNDED},
    {"fma", FLOATS, fused, ROUNDED " relu"},
    {"mad", FLOATS, fused, ROUNDED},
    {"div", FLOATS, divide, ROUNDED " full"},
    {"div.approx", FLOATS, divide_roughly, "ftz"},
    {"neg", FLOATS, negate, "ftz"},
    {"abs", FLOATS, absolute, "ftz"},
    {"min", FLOATS, minimum, "ftz NaN xorsign abs"},
    {"max", FLOATS, maximum, "ftz NaN xorsign abs"},
    {"rcp", FLOATS, reciprocal, ROUNDED " approx"},
    {"sqrt", FLOATS, root, ROUNDED " approx"},
    {"rsqrt.approx", FLOATS, reciprocal_root, "ftz"},
    {"sin.approx", FLOATS, sine, "ftz"},
    {"cos.approx", FLOATS, cosine, "ftz"},
    {"lg2.approx", FLOATS, logarithm, "ftz"},
    {"ex2.approx", FLOATS, power_of_two, "ftz"},
    {"tanh.approx", FLOATS, hyperbolic_tangent},
    {0},
};
