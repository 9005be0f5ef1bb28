/* Instructions that the scheduler carries out or that have nothing to do here, faults, and the driver's two functions. */
#include "warp.h"

#include <stdarg.h>
#include <stdio.h>

#define AXES(warp, first, lane) \
    (int)(warp)->registers[first][lane], (int)(warp)->registers[first + 1][lane], (int)(warp)->registers[first + 2][lane]

static _Noreturn void end_launch(Warp *warp, Ending ending) {
    warp->block->grid->ending = ending;
    longjmp(warp->block->grid->on_fault, 1);
}

void fault(Warp *warp, const Instruction *in, int lane, Ending ending, const char *format, ...) {
    char what[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    fprintf(stderr, "========= %s\n=========     at %s, line %d of its PTX\n", what, warp->block->grid->kernel->name, in->line);
    fprintf(stderr, "=========     by thread (%d,%d,%d) in block (%d,%d,%d)\n", AXES(warp, THREAD_ID, lane), AXES(warp, BLOCK_ID, lane));
    end_launch(warp, ending);
}

static void trap(Warp *warp, const Instruction *in) { fault(warp, in, __builtin_ctz(warp->active), LAUNCH_FAILED, "Trap"); }

/* Every access is finished when its instruction is, so there is nothing to order, fetch early or wait for. */
static void nothing(Warp *warp, const Instruction *in) {}

/* ---- vprintf and __assertfail. Their operands are the addresses of their parameters. ---- */

static uint64_t value_at(Warp *warp, const Instruction *in, int lane, uint64_t address, int size) {
    uint64_t value = 0;
    memcpy(&value, locate(warp, in, lane, GENERIC, address, size, READ), size);
    return value;
}

static uint64_t argument(Warp *warp, const Instruction *in, int lane, int number, int size) {
    return value_at(warp, in, lane, LOCAL_WINDOW + operand(warp, in, number)[lane], size);
}

static const char *text_at(Warp *warp, const Instruction *in, int lane, uint64_t address) {
    for (uint64_t at = address; value_at(warp, in, lane, at, 1); at++) {}
    return locate(warp, in, lane, GENERIC, address, 1, READ);
}

static void print_for_lane(Warp *warp, const Instruction *in, int lane) {
    const char *format = text_at(warp, in, lane, argument(warp, in, lane, 0, 8));
    uint64_t next_value = argument(warp, in, lane, 1, 8);
    while (*format) {
        if (*format != '%' || format[1] == '%') {
            putchar(*format);
            format += *format == '%' ? 2 : 1;
            continue;
        }
        char field[32];
        int length = 2 + strspn(format + 1, "#+- .0123456789hl");
        snprintf(field, sizeof field, "%.*s", length, format);
        char conversion = format[length - 1];
        if (!conversion) return;
        bool is_float = strchr("aAeEfFgG", conversion);
        int size = is_float || strpbrk(field, "lps") ? 8 : 4;
        next_value = (next_value + size - 1) / size * size;
        uint64_t value = value_at(warp, in, lane, next_value, size);
        if (is_float) printf(field, float_from_bits(value, type_named("f64")));
        else if (conversion == 's') printf(field, text_at(warp, in, lane, value));
        else if (strchr("cdiopuxX", conversion)) printf(field, value);
        next_value += size;
        format += length;
    }
}

void call_vprintf(Warp *warp, const Instruction *in) {
    EACH_LANE_IN(warp->active) print_for_lane(warp, in, lane);
    fflush(stdout);
}

void call_assertfail(Warp *warp, const Instruction *in) {
    enum { MESSAGE, FILE_NAME, LINE, FUNCTION };
    int lane = __builtin_ctz(warp->active);
    const char *texts[4];
    for (int i = MESSAGE; i <= FUNCTION; i++)
        if (i != LINE) texts[i] = text_at(warp, in, lane, argument(warp, in, lane, i, 8));
    fprintf(stderr, "%s:%d: %s: block: [%d,%d,%d], thread: [%d,%d,%d] Assertion `%s` failed.\n", texts[FILE_NAME],
            (int)argument(warp, in, lane, LINE, 4), texts[FUNCTION], AXES(warp, BLOCK_ID, lane), AXES(warp, THREAD_ID, lane),
            texts[MESSAGE]);
    end_launch(warp, ASSERTION_FAILED);
}

const Operation CONTROL_OPERATIONS[] = {
    {"bra", ANY_TYPE, NULL, "uni", BRANCH},
    {"ret", ANY_TYPE, NULL, "uni", RETURN},
    {"exit", ANY_TYPE, NULL, NULL, EXIT},
    {"bar.sync", ANY_TYPE, NULL, "cta", BARRIER},
    {"barrier.sync", ANY_TYPE, NULL, "cta aligned", BARRIER},
    {"bar.arrive", ANY_TYPE, NULL, "cta", ARRIVAL},
    {"barrier.arrive", ANY_TYPE, NULL, "cta aligned", ARRIVAL},
    {"bar.warp.sync", ANY_TYPE, nothing, NULL, FOR_MEMBERS},
    {"trap", ANY_TYPE, trap},
    {"membar", ANY_TYPE, nothing, "cta gl sys"},
    {"fence", ANY_TYPE, nothing, "sc acq_rel acquire release cta gpu sys cluster proxy async tensormap::generic shared::cta global"},
    {"cp.async.commit_group", ANY_TYPE, nothing, "bulk"},
    {"cp.async.wait_group", ANY_TYPE, nothing, "bulk read"},
    {"cp.async.wait_all", ANY_TYPE, nothing},
    {"createpolicy", ANY_TYPE, nothing, "fractional L2::evict_last L2::evict_normal L2::evict_first L2::evict_unchanged"},
    {"prefetch", ANY_TYPE, nothing, "global local param const tensormap L1 L2 L2::evict_last L2::evict_normal"},
    {"griddepcontrol", ANY_TYPE, nothing, "wait launch_dependents"},
    {"nanosleep", ANY_TYPE, nothing},
    {0},
};
