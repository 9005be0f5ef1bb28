/* A kernel while it runs. Each instruction is carried out for the 32 lanes of a warp at once. */
#ifndef SIMGPU_WARP_H
#define SIMGPU_WARP_H

#include "program.h"

#include <setjmp.h>
#include <string.h>

enum { LANES = 32, BARRIERS = 16, REMEMBERED_ALLOCATIONS = 8 };
#define ALL_LANES 0xFFFFFFFFu
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define EACH_LANE_IN(mask) for (uint32_t rest = (mask), lane; rest && (lane = __builtin_ctz(rest), 1); rest &= rest - 1)

typedef uint64_t Lanes[LANES];
typedef double Floats[LANES];

typedef struct {
    const Kernel *kernel;
    const Launch *launch;
    uint32_t dynamic_shared_base, shared_bytes;
    Span allocations[REMEMBERED_ALLOCATIONS]; /* the latest first */
    struct Block *blocks;                     /* those that are resident */
    Ending ending;
    jmp_buf on_fault;
} Grid;

typedef struct { int arrived, expected; /* zero: every thread that has not exited */ } Barrier;

typedef struct Block {
    Grid *grid;
    Warp *warps;
    int warp_count;
    char *shared;
    Barrier barriers[BARRIERS];
    bool is_running;
    struct Block *next;
} Block;

struct Warp {
    Lanes *registers;
    uint32_t active;  /* the lanes that carry out the present instruction */
    uint32_t live;    /* those that have not exited */
    uint32_t waiting; /* at `barrier` */
    uint32_t parked;  /* at a collective instruction, until the others come */
    int next[LANES];  /* each lane's next instruction */
    int barrier;
    int polls; /* reads that may be waiting for another warp or block to write */
    Block *block;
    char *local;
};

static inline uint64_t *element(const Warp *warp, const Instruction *in, int operand, int index) {
    return warp->registers[in->operands[operand].registers[index]];
}

static inline uint64_t *operand(const Warp *warp, const Instruction *in, int operand) { return element(warp, in, operand, 0); }

static inline void write_active(const Warp *warp, uint64_t *to, const uint64_t *values) {
    if (warp->active == ALL_LANES) memcpy(to, values, sizeof(Lanes));
    else EACH_LANE_IN(warp->active) to[lane] = values[lane];
}

static inline uint32_t lanes_where(const uint64_t *predicate, bool is_negated) {
    uint64_t mask = 0;
    for (uint64_t lane = 0; lane < LANES; lane++) mask |= (predicate[lane] & 1) << lane;
    return is_negated ? ~mask : mask;
}

static inline uint64_t fetch(const char *at, int size) {
    return size == 4 ? *(uint32_t *)at : size == 2 ? *(uint16_t *)at : size == 8 ? *(uint64_t *)at : *(uint8_t *)at;
}

static inline void deposit(char *at, int size, uint64_t bits) {
    if (size == 4) *(uint32_t *)at = bits;
    else if (size == 2) *(uint16_t *)at = bits;
    else if (size == 8) *(uint64_t *)at = bits;
    else *(uint8_t *)at = bits;
}

/* floats.c. Both apply the instruction's .ftz, and packing also its rounding and clamps. It adds a part to `out`. */
void unpack_floats(const Instruction *in, const Type *type, int part, const uint64_t *bits, double *out);
void pack_floats(const Instruction *in, const Type *type, int part, double *values, uint64_t *out);

/* memory.c: the operation that an atomic or a reduction names. */
uint64_t combine(const Instruction *in, const Type *type, uint64_t a, uint64_t b);

/* addresses.c */
typedef enum { READ, WRITE } Access;
char *locate(Warp *warp, const Instruction *in, int lane, Space space, uint64_t address, uint32_t size, Access access);
void locate_lanes(Warp *warp, const Instruction *in, uint32_t lanes, int operand, Space space, uint32_t size, Access access,
                  char **out);

/* Reports what a lane did wrong, and ends the launch. */
_Noreturn void fault(Warp *warp, const Instruction *in, int lane, Ending ending, const char *format, ...)
    __attribute__((format(printf, 5, 6)));

#endif
