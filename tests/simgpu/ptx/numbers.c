/* PTX's types, and the bits of floating-point numbers of any width. */
#include "program.h"

#include <math.h>
#include <string.h>

static const Type TYPES[] = {
    {"pred", UNSIGNED, 1, 1},
    {"b8", UNSIGNED, 8, 1}, {"b16", UNSIGNED, 16, 1}, {"b32", UNSIGNED, 32, 1}, {"b64", UNSIGNED, 64, 1},
    {"u8", UNSIGNED, 8, 1}, {"u16", UNSIGNED, 16, 1}, {"u32", UNSIGNED, 32, 1}, {"u64", UNSIGNED, 64, 1},
    {"s8", SIGNED, 8, 1}, {"s16", SIGNED, 16, 1}, {"s32", SIGNED, 32, 1}, {"s64", SIGNED, 64, 1},
    {"u16x2", UNSIGNED, 16, 2}, {"s16x2", SIGNED, 16, 2},
    {"f64", FLOAT, 64, 1, 11, 52},
    {"f32", FLOAT, 32, 1, 8, 23}, {"f32x2", FLOAT, 32, 2, 8, 23},
    {"tf32", FLOAT, 32, 1, 8, 10, 13},
    {"f16", FLOAT, 16, 1, 5, 10}, {"f16x2", FLOAT, 16, 2, 5, 10},
    {"bf16", FLOAT, 16, 1, 8, 7}, {"bf16x2", FLOAT, 16, 2, 8, 7},
    {"e5m2", FLOAT, 8, 1, 5, 2}, {"e5m2x2", FLOAT, 8, 2, 5, 2},
    {"e4m3", FLOAT, 8, 1, 4, 3, 0, HAS_ONLY_NAN}, {"e4m3x2", FLOAT, 8, 2, 4, 3, 0, HAS_ONLY_NAN},
    {"e2m1", FLOAT, 4, 1, 2, 1, 0, ALL_FINITE}, {"e2m1x2", FLOAT, 4, 2, 2, 1, 0, ALL_FINITE},
};

const Type *type_named(const char *name) {
    for (int i = 0; i < COUNT(TYPES); i++)
        if (!strcmp(TYPES[i].name, name)) return &TYPES[i];
    return NULL;
}

typedef union { double value; uint64_t bits; } Double;
enum { DOUBLE_FRACTION_BITS = 52, DOUBLE_BIAS = 1023 };

static int bias_of(const Type *type) { return (1 << (type->exponent_bits - 1)) - 1; }
static int magnitude_bits(const Type *type) { return type->exponent_bits + type->fraction_bits; }

static uint64_t largest_finite(const Type *type) {
    uint64_t all = low_bits(magnitude_bits(type));
    if (type->specials == HAS_INFINITY) return all - (1ull << type->fraction_bits);
    return type->specials == HAS_ONLY_NAN ? all - 1 : all;
}

double float_from_bits(uint64_t bits, const Type *type) {
    if (type->bits == 64) return (Double){.bits = bits}.value;
    bits >>= type->unused_low_bits;
    uint64_t magnitude = bits & low_bits(magnitude_bits(type)), fraction = bits & low_bits(type->fraction_bits);
    int64_t exponent = magnitude >> type->fraction_bits, significand = fraction | (exponent ? 1 << type->fraction_bits : 0);
    Double unit = {.bits = (MAX(exponent, 1) - bias_of(type) - type->fraction_bits + DOUBLE_BIAS) << DOUBLE_FRACTION_BITS};
    Double result = {significand * unit.value};
    if (magnitude > largest_finite(type)) result.value = fraction ? NAN : INFINITY;
    result.bits |= bits >> magnitude_bits(type) << 63;
    return result.value;
}

static bool rounds_inward(Rounding rounding, bool is_negative) {
    return rounding == TOWARD_ZERO || rounding == (is_negative ? UPWARD : DOWNWARD);
}

uint64_t float_to_bits(double value, const Type *type, Rounding rounding, bool stays_finite) {
    uint64_t bits = (Double){value}.bits, is_negative = bits >> 63;
    if (type->bits == 64) return bits;
    if (isnan(value)) return low_bits(magnitude_bits(type)) << type->unused_low_bits;

    int stored_exponent = bits >> DOUBLE_FRACTION_BITS & 0x7FF;
    uint64_t significand = (bits & low_bits(DOUBLE_FRACTION_BITS)) | (uint64_t)(stored_exponent != 0) << DOUBLE_FRACTION_BITS;
    int exponent = stored_exponent - DOUBLE_BIAS + bias_of(type);
    int dropped = MIN(DOUBLE_FRACTION_BITS - type->fraction_bits + MAX(1 - exponent, 0), 63);
    uint64_t half = 1ull << (dropped - 1), nudge;
    if (rounding == NEAREST_EVEN) nudge = half - 1 + (significand >> dropped & 1);
    else if (rounding == NEAREST_AWAY) nudge = half;
    else nudge = rounds_inward(rounding, is_negative) ? 0 : low_bits(dropped);

    /* The significand's leading one, and any carry out of it, add to the exponent. */
    uint64_t magnitude = ((uint64_t)MAX(exponent - 1, 0) << type->fraction_bits) + ((significand + nudge) >> dropped);
    if (magnitude > largest_finite(type)) {
        bool is_clamped = stays_finite || (rounds_inward(rounding, is_negative) && !isinf(value));
        magnitude = largest_finite(type) + !is_clamped;
    }
    return (is_negative << magnitude_bits(type) | magnitude) << type->unused_low_bits;
}
