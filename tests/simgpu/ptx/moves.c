/* Operations on values of any type: moving, choosing, comparing and converting them. */
#include "warp.h"

#include <math.h>

/* A vector on either side is packed into, or unpacked from, the one register on the other. */
static void move(Warp *warp, const Instruction *in) {
    int targets = in->operands[0].count, sources = in->operands[1].count;
    if (targets == 1 && sources == 1) {
        if (operand(warp, in, 0) != operand(warp, in, 1)) write_active(warp, operand(warp, in, 0), operand(warp, in, 1));
        return;
    }
    int width = in->types[0]->bits / MAX(targets, sources);
    uint64_t kept = sources > 1 ? low_bits(width) : ~0ull;
    Lanes whole = {0}, piece;
    for (int i = 0; i < sources; i++) {
        const uint64_t *from = element(warp, in, 1, i);
        EACH_LANE whole[lane] |= (from[lane] & kept) << i * width;
    }
    for (int i = 0; i < targets; i++) {
        EACH_LANE piece[lane] = whole[lane] >> i * width;
        write_active(warp, element(warp, in, 0, i), piece);
    }
}

static void choose(Warp *warp, const Instruction *in) {
    const uint64_t *yes = operand(warp, in, 1), *no = operand(warp, in, 2), *choice = operand(warp, in, 3);
    uint64_t flip = in->operands[3].is_negated;
    Lanes result;
    EACH_LANE result[lane] = no[lane] ^ ((yes[lane] ^ no[lane]) & -((choice[lane] ^ flip) & 1));
    write_active(warp, operand(warp, in, 0), result);
}

/* ---- Comparisons ---- */

static void compare(Warp *warp, const Instruction *in, const Type *given, int part, uint64_t *restrict out) {
    const Type type = *given;
    const uint64_t *left = operand(warp, in, 1), *right = operand(warp, in, 2), wanted = in->relations;
    if (type.kind == FLOAT) {
        Floats a, b;
        unpack_floats(in, &type, part, left, a);
        unpack_floats(in, &type, part, right, b);
        EACH_LANE {
            uint64_t relation = (a[lane] < b[lane]) * LESS | (a[lane] == b[lane]) * EQUAL | (a[lane] > b[lane]) * GREATER;
            out[lane] = ((relation ? relation : UNORDERED) & wanted) != 0;
        }
        return;
    }
    uint64_t to_signed_order = type.kind == SIGNED ? 0 : 1ull << 63;
    EACH_LANE {
        int64_t a = extend(left[lane], &type) ^ to_signed_order, b = extend(right[lane], &type) ^ to_signed_order;
        out[lane] = ((a < b ? LESS : a == b ? EQUAL : GREATER) & wanted) != 0;
    }
}

static void join_with_predicate(Warp *warp, const Instruction *in, uint64_t *truths) {
    if (in->operand_count < 4) return;
    EACH_LANE {
        uint64_t other = (operand(warp, in, 3)[lane] & 1) ^ in->operands[3].is_negated;
        truths[lane] = HAS(in, and) ? truths[lane] & other : HAS(in, or) ? truths[lane] | other : truths[lane] ^ other;
    }
}

/* The second result of p|q is the opposite comparison, or for a packed type that of the upper halves. */
static void set_predicate(Warp *warp, const Instruction *in) {
    int count = in->operands[0].count;
    Lanes results[2];
    for (int i = 0; i < count; i++) {
        bool is_opposite = i >= in->types[0]->parts;
        compare(warp, in, in->types[0], is_opposite ? 0 : i, results[i]);
        if (is_opposite) EACH_LANE results[i][lane] ^= 1;
        join_with_predicate(warp, in, results[i]);
    }
    for (int i = 0; i < count; i++) write_active(warp, element(warp, in, 0, i), results[i]);
}

static void set(Warp *warp, const Instruction *in) {
    const Type *to = in->types[0], *from = in->types[1];
    int width = to->bits * to->parts / from->parts;
    uint64_t truth = to->kind == FLOAT ? float_to_bits(1, to, NEAREST_EVEN, false) : low_bits(width);
    Lanes result = {0}, truths;
    for (int part = 0; part < from->parts; part++) {
        compare(warp, in, from, part, truths);
        join_with_predicate(warp, in, truths);
        EACH_LANE result[lane] |= truths[lane] * truth << part * width;
    }
    write_active(warp, operand(warp, in, 0), result);
}

#define TEST(name, holds) \
    static void name(Warp *warp, const Instruction *in) { \
        EACH_LANE_IN(warp->active) operand(warp, in, 0)[lane] = !!holds(float_from_bits(operand(warp, in, 1)[lane], in->types[0])); \
    }

TEST(test_finite, isfinite)
TEST(test_infinite, isinf)
TEST(test_number, !isnan)
TEST(test_nan, isnan)

/* ---- Conversions ---- */

static __int128 widened(uint64_t bits, const Type *type) {
    return type->kind == SIGNED ? (__int128)(int64_t)extend(bits, type) : (__int128)extend(bits, type);
}

static uint64_t clamped(__int128 value, const Type *type) {
    __int128 most = low_bits(type->bits - (type->kind == SIGNED)), least = type->kind == SIGNED ? -most - 1 : 0;
    return MAX(MIN(value, most), least);
}

static uint64_t float_to_integer(double value, const Type *to, const Type *from) {
    if (isnan(value)) return from->bits == 64 || to->bits == 64 ? extend(1ull << (to->bits - 1), to) : 0;
    return clamped(fabs(value) < 0x1p63 ? (int64_t)value : (__int128)MAX(MIN(value, 0x1p64), -0x1p64), to);
}

/* On the way to a narrower format, the bits that a double would round away are kept as one odd bit. */
static double integer_to_float(uint64_t bits, const Type *to, const Type *from) {
    uint64_t value = extend(bits, from), lost = low_bits(11);
    bool is_long = (from->kind == SIGNED && (int64_t)value < 0 ? -value : value) >> 53;
    if (is_long && to->bits < 64 && (value & lost)) value = (value & ~lost) | (lost + 1);
    return from->kind == SIGNED ? (double)(int64_t)value : (double)value;
}

static void convert(Warp *warp, const Instruction *in) {
    const Type to = *in->types[0], from = *in->types[1];
    Lanes result = {0};
    Floats values;
    for (int part = 0; part < to.parts; part++) {
        /* Of two sources, the first gives the upper part. */
        const uint64_t *bits = operand(warp, in, from.parts == to.parts ? 1 : 2 - part);
        if (from.kind == FLOAT) unpack_floats(in, &from, part % from.parts, bits, values);
        else if (to.kind == FLOAT) EACH_LANE values[lane] = integer_to_float(bits[lane], &to, &from);
        if (HAS(in, to_integer)) EACH_LANE values[lane] = rint(values[lane]);

        if (to.kind == FLOAT) pack_floats(in, &to, part, values, result);
        else if (from.kind == FLOAT) EACH_LANE result[lane] = float_to_integer(values[lane], &to, &from);
        else if (HAS(in, sat)) EACH_LANE result[lane] = clamped(widened(bits[lane], &from), &to);
        else EACH_LANE result[lane] = extend(extend(bits[lane], &from), &to);
    }
    write_active(warp, operand(warp, in, 0), result);
}

#define COMPARISONS "eq ne lt le gt ge lo ls hi hs equ neu ltu leu gtu geu num nan and or xor ftz"

const Operation MOVE_OPERATIONS[] = {
    {"mov", ANY_TYPE, move},
    {"selp", ANY_TYPE, choose},
    {"setp", ANY_TYPE, set_predicate, COMPARISONS},
    {"set", ANY_TYPE, set, COMPARISONS},
    {"testp.finite", FLOATS, test_finite},
    {"testp.infinite", FLOATS, test_infinite},
    {"testp.number", FLOATS, test_number},
    {"testp.notanumber", FLOATS, test_nan},
    {"cvt", ANY_TYPE, convert, "rn rna rz rm rp rni rzi rmi rpi ftz sat satfinite relu"},
    {0},
};
