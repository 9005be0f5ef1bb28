/* From a kernel's address to the host's, with the checks of compute-sanitizer's memcheck: bounds and alignment. */
#include "warp.h"

#include <inttypes.h>

static bool holds(Span span, uint64_t address, uint32_t size) {
    return address - span.base < span.size && size <= span.size - (address - span.base);
}

static Span allocation_at(Grid *grid, uint64_t address) {
    Span *remembered = grid->allocations, found;
    for (int i = 0; i < REMEMBERED_ALLOCATIONS; i++)
        if (holds(remembered[i], address, 1)) return remembered[i];
    if (!grid->launch->find_allocation(address, &found)) return (Span){0};
    memmove(remembered + 1, remembered, (REMEMBERED_ALLOCATIONS - 1) * sizeof *remembered);
    return remembered[0] = found;
}

static uint64_t to_generic(Space space, uint64_t address) { return window_of(space) ? window_of(space) + (uint32_t)address : address; }

static Span span_at(Warp *warp, int lane, Space space, uint64_t address) {
    Grid *grid = warp->block->grid;
    const Program *program = grid->kernel->program;
    uint64_t window = address >> 32 << 32;
    if (window == VARIABLE_WINDOW) return (Span){window, program->variable_bytes, program->variables};
    if (space == GLOBAL) return allocation_at(grid, address);
    if (window == SHARED_WINDOW) return (Span){window, grid->shared_bytes, warp->block->shared};
    if (window == LOCAL_WINDOW) return (Span){window, program->local_bytes, warp->local + lane * program->local_bytes};
    if (window == PARAMETER_WINDOW) return (Span){window, grid->kernel->parameter_bytes, grid->launch->parameters};
    return allocation_at(grid, address);
}

char *locate(Warp *warp, const Instruction *in, int lane, Space space, uint64_t address, uint32_t size, Access access) {
    static const char *const NAMES[] = {"generic", "__global__", "__shared__", "__local__", "__constant__", "parameter"};
    uint64_t generic = to_generic(space, address);
    Span span = span_at(warp, lane, space, generic);
    bool is_aligned = generic % size == 0;
    if (is_aligned && holds(span, generic, size)) return span.host + (generic - span.base);
    fault(warp, in, lane, is_aligned ? ILLEGAL_ADDRESS : MISALIGNED_ADDRESS, "Invalid %s %s of size %u bytes: address 0x%" PRIx64 " is %s",
          NAMES[space], access == READ ? "read" : "write", size, generic - window_of(space), is_aligned ? "out of bounds" : "misaligned");
}

void locate_lanes(Warp *warp, const Instruction *in, uint32_t lanes, int number, Space space, uint32_t size, Access access,
                  char **out) {
    if (!lanes) return;
    const uint64_t *bases = operand(warp, in, number);
    int64_t offset = in->operands[number].offset;
    int first = __builtin_ctz(lanes);
    Span span = span_at(warp, first, space, to_generic(space, bases[first] + offset));

    /* Nearly always the lanes all lie in the first one's span, and one pass shows it. */
    uint64_t kept_bits = window_of(space) ? UINT32_MAX : UINT64_MAX, shift = window_of(space) - span.base, strays = 0;
    for (uint64_t lane = 0; lane < LANES; lane++) {
        uint64_t address = (bases[lane] + offset) & kept_bits, within = address + shift;
        out[lane] = (char *)((uintptr_t)span.host + within);
        strays |= (uint64_t)((within > span.size - size) | ((address & (size - 1)) != 0)) << lane;
    }
    if (span.size < size || span.base == LOCAL_WINDOW) strays = ALL_LANES;
    EACH_LANE_IN(lanes & strays) out[lane] = locate(warp, in, lane, space, bases[lane] + offset, size, access);
}
