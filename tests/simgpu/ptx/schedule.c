/* Running a grid: which block, warp and lanes go next.
 *
 * Blocks run one after another, and each warp of a block runs until it meets a barrier. Only when a block keeps polling
 * memory does it give way, and the next one starts beside it. */
#include "warp.h"

#include <fenv.h>
#include <limits.h>
#include <stdlib.h>

enum { POLLS_BEFORE_GIVING_WAY = 64, SHARED_ALIGNMENT = 1024, UNWRITTEN = 0xFF /* reads as NaN */ };

/* ---- Lanes ---- */

static void send(Warp *warp, uint32_t lanes, int instruction) { EACH_LANE_IN(lanes) warp->next[lane] = instruction; }

static uint32_t members_of(const Warp *warp, const Instruction *in) {
    if (in->flow == COLLECTIVE) return warp->live;
    return warp->live & operand(warp, in, in->operand_count - 1)[__builtin_ctz(warp->active)];
}

static void arrive(Warp *warp, const Instruction *in) {
    int lane = __builtin_ctz(warp->active), number = operand(warp, in, 0)[lane] % BARRIERS;
    Barrier *barrier = &warp->block->barriers[number];
    barrier->arrived += __builtin_popcount(warp->active);
    barrier->expected = (uint32_t)operand(warp, in, 1)[lane];
    if (in->flow == ARRIVAL) return;
    warp->waiting |= warp->active;
    warp->barrier = number;
}

/* Runs lanes that are at the same instruction, until they part, must wait, or reach `others`, where more lanes are. */
static void run_together(Warp *warp, uint32_t lanes, int at, int others) {
    const Instruction *code = warp->block->grid->kernel->program->code;
    for (; at != others; at++) {
        const Instruction *in = &code[at];
        uint32_t active = in->guard ? lanes & lanes_where(warp->registers[in->guard], in->is_guard_negated) : lanes;
        if (!(warp->active = active)) continue;
        if (in->flow == COLLECTIVE || in->flow == FOR_MEMBERS) {
            if (members_of(warp, in) & ~lanes) {
                warp->parked |= lanes;
                break;
            }
        } else if (in->flow != PLAIN) {
            send(warp, lanes, at + 1);
            if (in->flow == CALL) EACH_LANE_IN(active) operand(warp, in, 0)[lane] = at + 1;
            if (in->flow == CALL || in->flow == BRANCH) send(warp, active, in->target);
            if (in->flow == RETURN) EACH_LANE_IN(active) warp->next[lane] = operand(warp, in, 0)[lane];
            if (in->flow == BARRIER || in->flow == ARRIVAL) arrive(warp, in);
            if (in->flow == EXIT) {
                warp->live &= ~active;
                warp->parked = 0; /* they may have been waiting for these */
            }
            return;
        }
        in->run(warp, in);
    }
    send(warp, lanes, at);
}

/* The lanes that are furthest behind go first, so lanes that have parted meet again. */
static void run_warp(Warp *warp) {
    uint32_t ready;
    while ((ready = warp->live & ~warp->waiting & ~warp->parked) && warp->polls < POLLS_BEFORE_GIVING_WAY) {
        int at = INT_MAX, others = INT_MAX;
        uint32_t lanes = 0;
        EACH_LANE_IN(ready) at = MIN(at, warp->next[lane]);
        EACH_LANE_IN(warp->live & ~warp->waiting) {
            if (warp->next[lane] == at) lanes |= 1u << lane;
            if (warp->next[lane] > at) others = MIN(others, warp->next[lane]);
        }
        warp->parked &= ~lanes;
        run_together(warp, lanes, at, others);
    }
}

/* ---- Blocks ---- */

static bool release_barriers(Block *block, int live_threads) {
    bool has_released = false;
    for (int number = 0; number < BARRIERS; number++) {
        Barrier *barrier = &block->barriers[number];
        int expected = barrier->expected ? barrier->expected : live_threads;
        if (!barrier->arrived || barrier->arrived < expected) continue;
        barrier->arrived -= expected;
        has_released = true;
        for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++)
            if (warp->barrier == number) warp->waiting = 0;
    }
    return has_released;
}

static _Noreturn void report_deadlock(Block *block) {
    Warp *warp = block->warps;
    while (!warp->live) warp++;
    int lane = __builtin_ctz(warp->live), at = warp->next[lane] - (warp->waiting >> lane & 1);
    fault(warp, &block->grid->kernel->program->code[at], lane, LAUNCH_FAILED, "Threads wait for each other for ever");
}

/* Returns when the block has finished, or gives way. */
static void run_block(Block *block) {
    for (bool gives_way = false; !gives_way;) {
        int live_threads = 0;
        for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++) {
            run_warp(warp);
            live_threads += __builtin_popcount(warp->live);
            if (warp->polls < POLLS_BEFORE_GIVING_WAY) continue;
            warp->polls = 0;
            gives_way = true;
        }
        if (!(block->is_running = live_threads > 0)) return;
        if (!release_barriers(block, live_threads) && !gives_way) report_deadlock(block);
    }
}

static void fill(uint64_t *lanes, uint64_t value) { EACH_LANE lanes[lane] = value; }

static void *unwritten(size_t size) { return memset(malloc(size + 1), UNWRITTEN, size); }

static void set_up_warp(Warp *warp, Block *block, int number) {
    const Program *program = block->grid->kernel->program;
    const Launch *launch = block->grid->launch;
    Lanes *registers = unwritten(program->register_count * sizeof(Lanes));
    *warp = (Warp){registers, .block = block, .local = unwritten(LANES * program->local_bytes)};
    for (int i = 0; i < program->constant_count; i++) fill(registers[program->constants[i].index], program->constants[i].bits);
    fill(registers[ZERO], 0);
    fill(registers[ONE], 1);
    fill(registers[WARP_ID], number);
    fill(registers[DYNAMIC_SHARED_BASE], block->grid->dynamic_shared_base);
    EACH_LANE {
        registers[LANE_ID][lane] = lane;
        registers[LANES_BELOW][lane] = low_bits(lane);
    }
    for (uint32_t axis = 0, stride = 1; axis < 3; stride *= launch->block[axis++]) {
        fill(registers[BLOCK_SIZE + axis], launch->block[axis]);
        fill(registers[GRID_SIZE + axis], launch->grid[axis]);
        EACH_LANE registers[THREAD_ID + axis][lane] = (number * LANES + lane) / stride % launch->block[axis];
    }
}

static int threads_of(const Launch *launch) { return launch->block[0] * launch->block[1] * launch->block[2]; }

static Block *new_block(Grid *grid) {
    Block *block = malloc(sizeof *block);
    int warp_count = (threads_of(grid->launch) + LANES - 1) / LANES;
    *block = (Block){grid, malloc(warp_count * sizeof(Warp)), warp_count, malloc(grid->shared_bytes + 1)};
    for (int number = 0; number < warp_count; number++) set_up_warp(&block->warps[number], block, number);
    return block;
}

static void start_block(Block *block, uint64_t number) {
    const Launch *launch = block->grid->launch;
    memset(block->shared, UNWRITTEN, block->grid->shared_bytes);
    memset(block->barriers, 0, sizeof block->barriers);
    block->is_running = true;
    for (int i = 0; i < block->warp_count; i++) {
        Warp *warp = &block->warps[i];
        warp->live = low_bits(MIN(threads_of(launch) - i * LANES, LANES));
        warp->polls = 0;
        send(warp, ALL_LANES, block->grid->kernel->entry);
        for (uint64_t axis = 0, rest = number; axis < 3; rest /= launch->grid[axis++])
            fill(warp->registers[BLOCK_ID + axis], rest % launch->grid[axis]);
    }
}

static void free_block(Block *block) {
    for (int i = 0; i < block->warp_count; i++) {
        free(block->warps[i].registers);
        free(block->warps[i].local);
    }
    free(block->warps);
    free(block->shared);
    free(block);
}

/* ---- The grid ---- */

static void run_grid(Grid *grid) {
    const Launch *launch = grid->launch;
    uint64_t started = 0, total = (uint64_t)launch->grid[0] * launch->grid[1] * launch->grid[2];
    for (int running = 0, resident = 0; running || started < total;) {
        if (running == resident && started < total && resident < launch->most_resident_blocks) {
            Block *block = new_block(grid);
            block->next = grid->blocks;
            grid->blocks = block;
            resident++;
        }
        running = 0;
        for (Block *block = grid->blocks; block; block = block->next) {
            if (!block->is_running && started < total) start_block(block, started++);
            if (block->is_running) run_block(block);
            running += block->is_running;
        }
    }
}

Ending ptx_run(const Kernel *kernel, const Launch *launch) {
    Grid *grid = calloc(1, sizeof *grid);
    uint32_t static_bytes = kernel->program->static_shared_bytes;
    grid->kernel = kernel;
    grid->launch = launch;
    grid->dynamic_shared_base = (static_bytes + SHARED_ALIGNMENT - 1) / SHARED_ALIGNMENT * SHARED_ALIGNMENT;
    grid->shared_bytes = launch->shared_bytes ? grid->dynamic_shared_base + launch->shared_bytes : static_bytes;

    fenv_t hosts; /* the host may be flushing subnormals to zero, and must not see our exceptions */
    fegetenv(&hosts);
    fesetenv(FE_DFL_ENV);
    if (!setjmp(grid->on_fault)) run_grid(grid);
    fesetenv(&hosts);

    for (Block *block = grid->blocks, *next; block; block = next) {
        next = block->next;
        free_block(block);
    }
    Ending ending = grid->ending;
    free(grid);
    return ending;
}
