/* Arithmetic on integers, and operations on bits. */
#include "warp.h"

/* Defines an operation by its value in one lane. a and b are extended from the type; x, y and z are the second, third
 * and fourth sources as they are, for those whose type is not the instruction's. */
#define LANEWISE(name, value) \
    static void name(Warp *warp, const Instruction *in) { \
        const Type type = *in->types[0]; \
        const int bits __attribute__((unused)) = type.bits, is_signed __attribute__((unused)) = type.kind == SIGNED; \
        const uint64_t *first = operand(warp, in, 1), *second = operand(warp, in, 2); \
        const uint64_t *third = operand(warp, in, 3), *fourth = operand(warp, in, 4); \
        Lanes result; \
        EACH_LANE { \
            __attribute__((unused)) uint64_t a = extend(first[lane], &type), b = extend(second[lane], &type); \
            __attribute__((unused)) uint64_t x = second[lane], y = third[lane], z = fourth[lane]; \
            result[lane] = (value); \
        } \
        write_active(warp, operand(warp, in, 0), result); \
    }

#define WIDE(value) (is_signed ? (__int128)(int64_t)(value) : (__int128)(value))
#define IS_LESS(a, b) (is_signed ? (int64_t)(a) < (int64_t)(b) : (a) < (b))
#define HIGH_PRODUCT (uint64_t)((unsigned __int128)WIDE(a) * WIDE(b) >> bits)

static uint64_t clamp_to_s32(int64_t value) { return MAX(MIN(value, INT32_MAX), INT32_MIN); }
static uint64_t unless_negative(const Instruction *in, uint64_t value) { return HAS(in, relu) && (int64_t)value < 0 ? 0 : value; }

LANEWISE(add, a + b)
LANEWISE(subtract, a - b)
LANEWISE(add_saturating, clamp_to_s32(a + b))
LANEWISE(subtract_saturating, clamp_to_s32(a - b))
LANEWISE(multiply_add, a * b + y) /* also mul and the wide forms: a missing source is zero, and the product has 64 bits */
LANEWISE(multiply_add_high, HIGH_PRODUCT + y)
LANEWISE(divide, b ? (uint64_t)(WIDE(a) / WIDE(b)) : ~0ull) /* the manual leaves division by zero open */
LANEWISE(remainder_of, b ? (uint64_t)(WIDE(a) % WIDE(b)) : ~0ull)
LANEWISE(negate, -a)
LANEWISE(absolute, (int64_t)a < 0 ? -a : a)
LANEWISE(minimum, unless_negative(in, IS_LESS(a, b) ? a : b))
LANEWISE(maximum, unless_negative(in, IS_LESS(a, b) ? b : a))

/* ---- Bits ---- */

static uint64_t shift_down(uint64_t value, uint32_t count, bool is_signed) {
    uint64_t fill = is_signed && (int64_t)value < 0 ? ~0ull : 0;
    return count > 63 ? fill : ((value ^ fill) >> count) ^ fill;
}

static uint64_t extract_field(uint64_t value, uint8_t start, uint8_t length, bool is_signed) {
    uint64_t field = shift_down(value, start, is_signed);
    bool is_negative = is_signed && length && (field >> MIN(length - 1, 63) & 1);
    return is_negative ? field | ~low_bits(length) : field & low_bits(length);
}

static uint64_t insert_field(uint64_t field, uint64_t into, uint8_t start, uint8_t length) {
    return start > 63 ? into : (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start;
}

static uint64_t reversed(uint64_t value, int bits) {
    uint64_t result = 0;
    for (int bit = 0; bit < bits; bit++) result = result << 1 | (value >> bit & 1);
    return result;
}

static uint64_t highest_bit(const Instruction *in, uint64_t value) {
    if (!value) return UINT32_MAX;
    int position = 63 - __builtin_clzll(value);
    return HAS(in, shiftamt) ? in->types[0]->bits - 1 - position : position;
}

static uint64_t permuted(uint64_t bytes, uint32_t selectors) {
    uint64_t result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        int8_t byte = bytes >> 8 * (selectors & 7);
        result |= (uint64_t)(uint8_t)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

static uint64_t by_truth_table(uint64_t a, uint64_t b, uint64_t c, uint8_t table) {
    uint64_t result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

static uint64_t dot_of_bytes(const Instruction *in, uint64_t a, uint64_t b) {
    int64_t sum = 0;
    for (int i = 0; i < 4; i++, a >>= 8, b >>= 8)
        sum += (in->types[0]->kind == SIGNED ? (int8_t)a : (uint8_t)a) * (in->types[1]->kind == SIGNED ? (int8_t)b : (uint8_t)b);
    return sum;
}

#define FUNNEL_COUNT (HAS(in, wrap) ? y & 31 : MIN((uint32_t)y, 32))

LANEWISE(and, a & b)
LANEWISE(or, a | b)
LANEWISE(xor, a ^ b)
LANEWISE(not, ~a)
LANEWISE(logical_not, !a)
LANEWISE(shift_left, (uint32_t)x > 63 ? 0 : a << (x & 63))
LANEWISE(shift_right, shift_down(a, x, is_signed))
LANEWISE(funnel_left, (b << 32 | a) << FUNNEL_COUNT >> 32)
LANEWISE(funnel_right, (b << 32 | a) >> FUNNEL_COUNT)
LANEWISE(extract, extract_field(a, x, y, is_signed))
LANEWISE(insert, insert_field(a, b, y, z))
LANEWISE(count_ones, __builtin_popcountll(a))
LANEWISE(count_leading_zeros, a ? __builtin_clzll(a) - (64 - bits) : bits)
LANEWISE(find_highest, highest_bit(in, is_signed && (int64_t)a < 0 ? ~a : a))
LANEWISE(reverse, reversed(a, bits))
LANEWISE(permute, permuted(b << 32 | a, y))
LANEWISE(look_up_logic, by_truth_table(a, b, y, z))
LANEWISE(dot_add, dot_of_bytes(in, a, b) + y)
LANEWISE(copy_sign, (a & ~low_bits(bits - 1)) | (b & low_bits(bits - 1)))

/* ---- Two halves in a register ---- */

#define BY_HALVES(name, value) \
    static uint64_t name##_half(const Instruction *in, int64_t a, int64_t b) { return (uint16_t)(value); } \
    LANEWISE(name, name##_half(in, a, b) | name##_half(in, extend(first[lane] >> 16, &type), extend(x >> 16, &type)) << 16)

BY_HALVES(add_halves, a + b)
BY_HALVES(minimum_of_halves, unless_negative(in, MIN(a, b)))
BY_HALVES(maximum_of_halves, unless_negative(in, MAX(a, b)))

/* ---- The carry flag ---- */

typedef enum { SUM, DIFFERENCE, LOW_PRODUCT_SUM, HIGH_PRODUCT_SUM } Carried;

static void carry(Warp *warp, const Instruction *in, Carried what, bool takes_carry) {
    const Type *type = in->types[0];
    const int bits = type->bits, is_signed = type->kind == SIGNED;
    EACH_LANE_IN(warp->active) {
        uint64_t a = extend(operand(warp, in, 1)[lane], type), b = extend(operand(warp, in, 2)[lane], type);
        uint64_t left = what == LOW_PRODUCT_SUM ? a * b : what == HIGH_PRODUCT_SUM ? HIGH_PRODUCT : a;
        uint64_t right = what == SUM || what == DIFFERENCE ? b : operand(warp, in, 3)[lane];
        __int128 step = (__int128)(right & low_bits(bits)) + (takes_carry & warp->registers[CARRY][lane]);
        __int128 total = (left & low_bits(bits)) + (what == DIFFERENCE ? -step : step);
        operand(warp, in, 0)[lane] = total;
        if (HAS(in, cc)) warp->registers[CARRY][lane] = total >> bits & 1;
    }
}

#define CARRYING(name, what) \
    static void name##_cc(Warp *warp, const Instruction *in) { carry(warp, in, what, false); } \
    static void name##_with_carry(Warp *warp, const Instruction *in) { carry(warp, in, what, true); }

CARRYING(add, SUM)
CARRYING(subtract, DIFFERENCE)
CARRYING(mad_low, LOW_PRODUCT_SUM)
CARRYING(mad_high, HIGH_PRODUCT_SUM)

const Operation INTEGER_OPERATIONS[] = {
    {"add.s16x2", INTEGERS, add_halves}, {"add.u16x2", INTEGERS, add_halves},
    {"min.s16x2", INTEGERS, minimum_of_halves, "relu"}, {"min.u16x2", INTEGERS, minimum_of_halves},
    {"max.s16x2", INTEGERS, maximum_of_halves, "relu"}, {"max.u16x2", INTEGERS, maximum_of_halves},
    {"add", INTEGERS, add}, {"add.sat", INTEGERS, add_saturating},
    {"sub", INTEGERS, subtract}, {"sub.sat", INTEGERS, subtract_saturating},
    {"mul", INTEGERS, multiply_add, "lo wide"}, {"mul.hi", INTEGERS, multiply_add_high},
    {"mad", INTEGERS, multiply_add, "lo wide"}, {"mad.hi", INTEGERS, multiply_add_high},
    {"div", INTEGERS, divide}, {"rem", INTEGERS, remainder_of},
    {"neg", INTEGERS, negate}, {"abs", INTEGERS, absolute},
    {"min", INTEGERS, minimum, "relu"}, {"max", INTEGERS, maximum, "relu"},
    {"add.cc", INTEGERS, add_cc}, {"addc", INTEGERS, add_with_carry, "cc"},
    {"sub.cc", INTEGERS, subtract_cc}, {"subc", INTEGERS, subtract_with_carry, "cc"},
    {"mad.lo.cc", INTEGERS, mad_low_cc}, {"madc.lo", INTEGERS, mad_low_with_carry, "cc"},
    {"mad.hi.cc", INTEGERS, mad_high_cc}, {"madc.hi", INTEGERS, mad_high_with_carry, "cc"},
    {"and", INTEGERS, and}, {"or", INTEGERS, or}, {"xor", INTEGERS, xor},
    {"not", INTEGERS, not}, {"cnot", INTEGERS, logical_not}, {"lop3", INTEGERS, look_up_logic},
    {"shl", INTEGERS, shift_left}, {"shr", INTEGERS, shift_right},
    {"shf.l", INTEGERS, funnel_left, "wrap clamp"}, {"shf.r", INTEGERS, funnel_right, "wrap clamp"},
    {"bfe", INTEGERS, extract}, {"bfi", INTEGERS, insert}, {"bfind", INTEGERS, find_highest, "shiftamt"},
    {"popc", INTEGERS, count_ones}, {"clz", INTEGERS, count_leading_zeros}, {"brev", INTEGERS, reverse},
    {"prmt", INTEGERS, permute}, {"dp4a", INTEGERS, dot_add}, {"copysign", FLOATS, copy_sign},
    {0},
};
