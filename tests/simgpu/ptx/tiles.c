/* The copies of tiles that Triton's tensor descriptors become, their tensor maps, and the barriers in memory that
 * announce them. A copy is finished when its instruction is. */
#include "warp.h"

#include <math.h>

/* ---- mbarrier ---- */

typedef struct { uint64_t phase : 1, expected : 20, pending : 20; int64_t awaited_bytes : 23; } MemoryBarrier;

static void *place(Warp *warp, const Instruction *in, int lane, int number, Space space, uint32_t size, Access access) {
    return locate(warp, in, lane, space, operand(warp, in, number)[lane] + in->operands[number].offset, size, access);
}

static MemoryBarrier *barrier_at(Warp *warp, const Instruction *in, int lane, int number) {
    return place(warp, in, lane, number, in->space == GENERIC ? GENERIC : SHARED, sizeof(MemoryBarrier), WRITE);
}

static void advance(MemoryBarrier *barrier, int arrivals, int bytes) {
    barrier->pending -= arrivals;
    barrier->awaited_bytes += bytes;
    if (barrier->pending || barrier->awaited_bytes) return;
    barrier->phase ^= 1;
    barrier->pending = barrier->expected;
}

static void initialise_barrier(Warp *warp, const Instruction *in) {
    const uint64_t *counts = operand(warp, in, 1);
    EACH_LANE_IN(warp->active) *barrier_at(warp, in, lane, 0) = (MemoryBarrier){0, counts[lane], counts[lane]};
}

static void arrive(Warp *warp, const Instruction *in) {
    EACH_LANE_IN(warp->active) advance(barrier_at(warp, in, lane, 1), in->operand_count > 2 ? operand(warp, in, 2)[lane] : 1, 0);
}

static void arrive_expecting(Warp *warp, const Instruction *in) {
    EACH_LANE_IN(warp->active) advance(barrier_at(warp, in, lane, 1), 1, operand(warp, in, 2)[lane]);
}

static void test_phase(Warp *warp, const Instruction *in) {
    uint64_t *has_ended = operand(warp, in, 0);
    EACH_LANE_IN(warp->active) has_ended[lane] = barrier_at(warp, in, lane, 1)->phase != (operand(warp, in, 2)[lane] & 1);
    warp->polls += (warp->active & lanes_where(has_ended, true)) != 0;
}

/* ---- Tensor maps that a kernel writes. A field with axes has the axis before the value. ---- */

#define REPLACE(name, field) \
    static void name(Warp *warp, const Instruction *in) { \
        EACH_LANE_IN(warp->active) { \
            TensorMap *map = place(warp, in, lane, 0, in->space, sizeof *map, WRITE); \
            int axis __attribute__((unused)) = operand(warp, in, 1)[lane] % MOST_AXES; \
            map->field = operand(warp, in, in->operand_count - 1)[lane]; \
        } \
    }

REPLACE(replace_address, address)
REPLACE(replace_rank, last_axis)
REPLACE(replace_box, box[axis])
REPLACE(replace_size, sizes[axis])
REPLACE(replace_stride, strides[axis])
REPLACE(replace_step, steps[axis])
REPLACE(replace_type, type)
REPLACE(replace_interleave, interleave)
REPLACE(replace_swizzle, swizzle)
REPLACE(replace_fill, fills_with_nan)

static void publish_map(Warp *warp, const Instruction *in) {
    int lane = __builtin_ctz(warp->active);
    *(TensorMap *)place(warp, in, lane, 0, GLOBAL, sizeof(TensorMap), WRITE) = *(TensorMap *)place(warp, in, lane, 1, SHARED, sizeof(TensorMap), READ);
}

/* ---- Copies. The operand with the tensor map is [map, {coordinates}]. ---- */

typedef enum { LOAD, STORE, REDUCE } Direction;

static const Type *type_of(Warp *warp, const Instruction *in, int lane, const TensorMap *map) {
    static const char *const NAMES[] = {"u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32"};
    bool is_known = map->type < COUNT(NAMES) && map->last_axis < MOST_AXES && !map->interleave && map->swizzle <= 3;
    for (int axis = 0; is_known && axis <= map->last_axis; axis++) is_known = map->steps[axis] == 1;
    if (!is_known) fault(warp, in, lane, LAUNCH_FAILED, "A tensor map that is invalid, or of a kind that is not simulated");
    return type_named(NAMES[map->type]);
}

/* The global address of a tile's nth element, or zero if that lies outside the tensor. */
static uint64_t address_of(const TensorMap *map, const int32_t *corner, uint32_t number, int size) {
    uint64_t address = map->address;
    for (int axis = 0; axis <= map->last_axis; number /= map->box[axis++]) {
        int64_t index = (int64_t)corner[axis] + number % map->box[axis];
        if (index < 0 || index >= map->sizes[axis]) return 0;
        address += index * (axis ? map->strides[axis - 1] : size);
    }
    return address;
}

/* Each row of 128 bytes has its pieces of 16 bytes in another order. */
static uint32_t swizzled(uint32_t address, int mode) { return address ^ (address >> 7 & low_bits(mode)) << 4; }

static uint32_t copy_tile(Warp *warp, const Instruction *in, int lane, Direction direction) {
    enum { TILE_ALIGNMENT = 128, MAP_ALIGNMENT = 64 };
    int tile = direction == LOAD ? 0 : 1, tensor = 1 - tile;
    const TensorMap *map = place(warp, in, lane, tensor, GENERIC, MAP_ALIGNMENT, READ);
    const Type *type = type_of(warp, in, lane, map), *single = type_named("f32");
    uint32_t start = operand(warp, in, tile)[lane] + in->operands[tile].offset, count = 1, size = type->bits / 8;
    if (start % TILE_ALIGNMENT) fault(warp, in, lane, MISALIGNED_ADDRESS, "A tile at 0x%x of shared memory is misaligned", start);
    int32_t corner[MOST_AXES];
    for (int axis = 0; axis <= map->last_axis; count *= map->box[axis++]) corner[axis] = element(warp, in, tensor, 1 + axis)[lane];

    for (uint32_t number = 0; number < count; number++) {
        char *near = locate(warp, in, lane, SHARED, swizzled(start + number * size, map->swizzle), size, direction == LOAD ? WRITE : READ);
        uint64_t address = address_of(map, corner, number, size);
        char *far = address ? locate(warp, in, lane, GLOBAL, address, size, direction == LOAD ? READ : WRITE) : NULL;
        if (direction == LOAD) {
            uint64_t bits = far ? fetch(far, size) : map->fills_with_nan ? float_to_bits(NAN, type, NEAREST_EVEN, false) : 0;
            deposit(near, size, type->unused_low_bits ? float_to_bits(float_from_bits(bits, single), type, NEAREST_EVEN, false) : bits);
        } else if (far) {
            deposit(far, size, direction == STORE ? fetch(near, size) : combine(in, type, fetch(far, size), fetch(near, size)));
        }
    }
    return count * size;
}

static void load_tile(Warp *warp, const Instruction *in) {
    EACH_LANE_IN(warp->active) advance(barrier_at(warp, in, lane, 2), 0, -copy_tile(warp, in, lane, LOAD));
}

static void store_tile(Warp *warp, const Instruction *in) { EACH_LANE_IN(warp->active) copy_tile(warp, in, lane, STORE); }
static void reduce_tile(Warp *warp, const Instruction *in) { EACH_LANE_IN(warp->active) copy_tile(warp, in, lane, REDUCE); }

#define BARRIER_WORDS "shared shared::cta release acquire relaxed cta"
#define MAP_WORDS "tile global shared::cta b1024"
#define COPY_WORDS "1d 2d 3d 4d 5d tile global shared::cta shared::cluster L2::cache_hint "

const Operation TILE_OPERATIONS[] = {
    {"mbarrier.init", ANY_TYPE, initialise_barrier, BARRIER_WORDS},
    {"mbarrier.inval", ANY_TYPE, initialise_barrier, BARRIER_WORDS},
    {"mbarrier.arrive", ANY_TYPE, arrive, BARRIER_WORDS},
    {"mbarrier.arrive.expect_tx", ANY_TYPE, arrive_expecting, BARRIER_WORDS},
    {"mbarrier.try_wait.parity", ANY_TYPE, test_phase, BARRIER_WORDS},
    {"tensormap.replace.global_address", ANY_TYPE, replace_address, MAP_WORDS},
    {"tensormap.replace.rank", ANY_TYPE, replace_rank, MAP_WORDS},
    {"tensormap.replace.box_dim", ANY_TYPE, replace_box, MAP_WORDS},
    {"tensormap.replace.global_dim", ANY_TYPE, replace_size, MAP_WORDS},
    {"tensormap.replace.global_stride", ANY_TYPE, replace_stride, MAP_WORDS},
    {"tensormap.replace.element_stride", ANY_TYPE, replace_step, MAP_WORDS},
    {"tensormap.replace.elemtype", ANY_TYPE, replace_type, MAP_WORDS},
    {"tensormap.replace.interleave_layout", ANY_TYPE, replace_interleave, MAP_WORDS},
    {"tensormap.replace.swizzle_mode", ANY_TYPE, replace_swizzle, MAP_WORDS},
    {"tensormap.replace.fill_mode", ANY_TYPE, replace_fill, MAP_WORDS},
    {"tensormap.cp_fenceproxy", ANY_TYPE, publish_map, "global shared::cta tensormap::generic release cta gpu sys sync aligned", COLLECTIVE},
    {"cp.async.bulk.tensor.mbarrier::complete_tx::bytes", ANY_TYPE, load_tile, COPY_WORDS},
    {"cp.async.bulk.tensor.bulk_group", ANY_TYPE, store_tile, COPY_WORDS},
    {"cp.reduce.async.bulk.tensor.bulk_group", ANY_TYPE, reduce_tile, COPY_WORDS "add min max inc dec and or xor"},
    {0},
};
