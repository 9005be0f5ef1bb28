/* Operations in which the lanes of a warp see each other's registers. */
#include "warp.h"

typedef enum { UP, DOWN, BUTTERFLY, INDEXED } Shuffle;

static inline void shuffle(Warp *warp, const Instruction *in, Shuffle mode) {
    const uint64_t *values = operand(warp, in, 1), *steps = operand(warp, in, 2), *limits = operand(warp, in, 3);
    Lanes result, is_in_range;
    EACH_LANE {
        int step = steps[lane] & 31, segment = limits[lane] >> 8 & 31;
        int first = lane & segment, bound = first | (limits[lane] & 31 & ~segment);
        int source = mode == UP ? lane - step : mode == DOWN ? lane + step : mode == BUTTERFLY ? lane ^ step : first | (step & ~segment);
        is_in_range[lane] = mode == UP ? source >= bound : source <= bound;
        result[lane] = values[is_in_range[lane] ? source : lane];
    }
    write_active(warp, operand(warp, in, 0), result);
    if (in->operands[0].count > 1) write_active(warp, element(warp, in, 0, 1), is_in_range);
}

static void shuffle_up(Warp *warp, const Instruction *in) { shuffle(warp, in, UP); }
static void shuffle_down(Warp *warp, const Instruction *in) { shuffle(warp, in, DOWN); }
static void shuffle_butterfly(Warp *warp, const Instruction *in) { shuffle(warp, in, BUTTERFLY); }
static void shuffle_indexed(Warp *warp, const Instruction *in) { shuffle(warp, in, INDEXED); }

static uint32_t partners_of(const Warp *warp, const Instruction *in, int lane) { return warp->active & operand(warp, in, 2)[lane]; }

#define VOTE(name, outcome) \
    static void name(Warp *warp, const Instruction *in) { \
        uint32_t all_ayes = lanes_where(operand(warp, in, 1), in->operands[1].is_negated); \
        EACH_LANE_IN(warp->active) { \
            uint32_t voters = partners_of(warp, in, lane), ayes = all_ayes & voters; \
            operand(warp, in, 0)[lane] = (outcome); \
        } \
    }

VOTE(vote_all, ayes == voters)
VOTE(vote_any, ayes != 0)
VOTE(vote_alike, ayes == 0 || ayes == voters)
VOTE(ballot, ayes)

static void reduce(Warp *warp, const Instruction *in) {
    const uint64_t *values = operand(warp, in, 1);
    uint64_t total = 0;
    uint32_t counted = 0;
    Lanes result;
    EACH_LANE_IN(warp->active) {
        uint32_t partners = partners_of(warp, in, lane) | 1u << lane;
        if (partners != counted) {
            total = values[__builtin_ctz(partners)];
            EACH_LANE_IN(partners & (partners - 1)) total = combine(in, in->types[0], total, values[lane]);
            counted = partners;
        }
        result[lane] = total;
    }
    write_active(warp, operand(warp, in, 0), result);
}

static void active_mask(Warp *warp, const Instruction *in) { EACH_LANE_IN(warp->active) operand(warp, in, 0)[lane] = warp->active; }

static void elect(Warp *warp, const Instruction *in) {
    uint32_t leader = __builtin_ctz(warp->active);
    EACH_LANE_IN(warp->active) {
        element(warp, in, 0, 0)[lane] = leader;
        element(warp, in, 0, 1)[lane] = lane == leader;
    }
}

const Operation WARP_OPERATIONS[] = {
    {"shfl.sync.up", INTEGERS, shuffle_up, NULL, FOR_MEMBERS},
    {"shfl.sync.down", INTEGERS, shuffle_down, NULL, FOR_MEMBERS},
    {"shfl.sync.bfly", INTEGERS, shuffle_butterfly, NULL, FOR_MEMBERS},
    {"shfl.sync.idx", INTEGERS, shuffle_indexed, NULL, FOR_MEMBERS},
    {"vote.sync.all", INTEGERS, vote_all, NULL, FOR_MEMBERS},
    {"vote.sync.any", INTEGERS, vote_any, NULL, FOR_MEMBERS},
    {"vote.sync.uni", INTEGERS, vote_alike, NULL, FOR_MEMBERS},
    {"vote.sync.ballot", INTEGERS, ballot, NULL, FOR_MEMBERS},
    {"redux.sync", INTEGERS, reduce, "add min max and or xor", FOR_MEMBERS},
    {"elect.sync", ANY_TYPE, elect, NULL, FOR_MEMBERS},
    {"activemask", INTEGERS, active_mask},
    {0},
};
