/* Loads, stores, copies and atomics. */
#include "warp.h"

#include <float.h>
#include <math.h>

static int size_of(const Type *type) { return type->bits * type->parts / 8; }

static void load(Warp *warp, const Instruction *in) {
    const Type *type = in->types[0];
    int size = size_of(type), count = in->operands[0].count;
    char *places[LANES];
    locate_lanes(warp, in, warp->active, 1, in->space, size * count, READ, places);
    for (int i = 0; i < count; i++) {
        uint64_t *to = element(warp, in, 0, i);
        EACH_LANE_IN(warp->active) to[lane] = fetch(places[lane] + i * size, size);
        if (type->kind == SIGNED) EACH_LANE_IN(warp->active) to[lane] = extend(to[lane], type);
    }
    warp->polls += HAS(in, volatile) || HAS(in, relaxed) || HAS(in, acquire);
}

static void store(Warp *warp, const Instruction *in) {
    int size = size_of(in->types[0]), count = in->operands[1].count;
    char *places[LANES];
    locate_lanes(warp, in, warp->active, 0, in->space, size * count, WRITE, places);
    for (int i = 0; i < count; i++) {
        const uint64_t *from = element(warp, in, 1, i);
        EACH_LANE_IN(warp->active) deposit(places[lane] + i * size, size, from[lane]);
    }
}

/* A fourth operand says how many bytes come from the source, or that none does. The rest are zero. */
static void copy_async(Warp *warp, const Instruction *in) {
    uint32_t size = operand(warp, in, 2)[0], given[LANES], readers = 0;
    bool is_partial = in->operand_count - HAS(in, cache_hint) > 3;
    EACH_LANE_IN(warp->active) {
        uint32_t limit = operand(warp, in, 3)[lane];
        given[lane] = !is_partial ? size : !in->operands[3].is_predicate ? MIN(limit, size) : limit & 1 ? 0 : size;
        readers |= (uint32_t)(given[lane] > 0) << lane;
    }
    char *targets[LANES], *sources[LANES];
    locate_lanes(warp, in, warp->active, 0, SHARED, size, WRITE, targets);
    locate_lanes(warp, in, readers, 1, GLOBAL, size, READ, sources);
    EACH_LANE_IN(warp->active) memset(targets[lane], 0, size);
    EACH_LANE_IN(readers) memcpy(targets[lane], sources[lane], given[lane]);
}

void copy_parameter(Warp *warp, const Instruction *in) {
    EACH_LANE_IN(warp->active) {
        char *to = locate(warp, in, lane, LOCAL, operand(warp, in, 0)[lane], 1, WRITE);
        memcpy(to, locate(warp, in, lane, LOCAL, operand(warp, in, 1)[lane], 1, READ), operand(warp, in, 2)[lane]);
    }
}

/* ---- Atomics ---- */

static uint64_t combine_integers(const Instruction *in, const Type *type, uint64_t a, uint64_t b) {
    a = extend(a, type);
    b = extend(b, type);
    bool is_less = type->kind == SIGNED ? (int64_t)a < (int64_t)b : a < b;
    if (HAS(in, add)) return a + b;
    if (HAS(in, min)) return is_less ? a : b;
    if (HAS(in, max)) return is_less ? b : a;
    if (HAS(in, and)) return a & b;
    if (HAS(in, or)) return a | b;
    if (HAS(in, xor)) return a ^ b;
    if (HAS(in, inc)) return is_less ? a + 1 : 0;
    if (HAS(in, dec)) return a == 0 || a > b ? b : a - 1;
    return b; /* exch */
}

static double flushed(double value, bool flushes) { return flushes && fabs(value) < FLT_MIN ? copysign(0, value) : value; }

static uint64_t combine_floats(const Instruction *in, const Type *type, uint64_t a, uint64_t b) {
    bool flushes = type->bits == 32 && in->space != SHARED; /* global memory's adder has no f32 subnormals */
    uint64_t result = 0;
    for (int shift = 0; shift < type->bits * type->parts; shift += type->bits) {
        double x = flushed(float_from_bits(a >> shift, type), flushes), y = flushed(float_from_bits(b >> shift, type), flushes);
        double value = HAS(in, add) ? x + y : HAS(in, min) ? fmin(x, y) : fmax(x, y);
        result |= float_to_bits(flushed(value, flushes), type, NEAREST_EVEN, false) << shift;
    }
    return result;
}

uint64_t combine(const Instruction *in, const Type *type, uint64_t a, uint64_t b) {
    return type->kind == FLOAT ? combine_floats(in, type, a, b) : combine_integers(in, type, a, b);
}

/* `address` is the address's place among the operands: atom has a result before it, and red has none. */
static void update(Warp *warp, const Instruction *in, int address) {
    int size = size_of(in->types[0]), count = in->operands[address + 1].count;
    char *places[LANES];
    bool has_changed = false;
    locate_lanes(warp, in, warp->active, address, in->space, size * count, WRITE, places);
    EACH_LANE_IN(warp->active) {
        for (int i = 0; i < count; i++) {
            char *at = places[lane] + i * size;
            uint64_t old = fetch(at, size), given = element(warp, in, address + 1, i)[lane], new;
            if (HAS(in, cas)) new = old == extend(given, in->types[0]) ? operand(warp, in, 3)[lane] : old;
            else new = combine(in, in->types[0], old, given);
            deposit(at, size, new);
            has_changed |= fetch(at, size) != old;
            if (address) element(warp, in, 0, i)[lane] = old;
        }
    }
    warp->polls += address && !has_changed;
}

static void atom(Warp *warp, const Instruction *in) { update(warp, in, 1); }
static void red(Warp *warp, const Instruction *in) { update(warp, in, 0); }

static void convert_address(Warp *warp, const Instruction *in) {
    uint64_t window = window_of(in->space);
    const uint64_t *from = operand(warp, in, 1);
    Lanes result;
    EACH_LANE result[lane] = !window ? from[lane] : HAS(in, to) ? from[lane] - window : window + (uint32_t)from[lane];
    write_active(warp, operand(warp, in, 0), result);
}

#define SPACES "global shared shared::cta local const param param::entry param::func "
#define ORDERS "weak volatile relaxed acquire release acq_rel cta cluster gpu sys "
#define HINTS \
    "nc ca cg cs lu cv wb wt L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate " \
    "L2::evict_normal L2::evict_first L2::evict_last L2::cache_hint L2::64B L2::128B L2::256B "
#define ACCESS SPACES ORDERS HINTS "v2 v4 v8 "

const Operation MEMORY_OPERATIONS[] = {
    {"ld", ANY_TYPE, load, ACCESS},
    {"ldu", ANY_TYPE, load, ACCESS},
    {"st", ANY_TYPE, store, ACCESS},
    {"cp.async.global", ANY_TYPE, copy_async, HINTS "shared shared::cta"},
    {"atom", ANY_TYPE, atom, ACCESS "add min max and or xor inc dec exch cas noftz"},
    {"red", ANY_TYPE, red, ACCESS "add min max and or xor inc dec noftz"},
    {"cvta", ANY_TYPE, convert_address, SPACES "to"},
    {0},
};
