/* PTX once it has been read: types, instructions and the program that holds them. */
#ifndef SIMGPU_PROGRAM_H
#define SIMGPU_PROGRAM_H

#include "ptx.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* ---- Types (numbers.c) ---- */

typedef enum { UNSIGNED, SIGNED, FLOAT } Kind;
typedef enum { HAS_INFINITY, HAS_ONLY_NAN, ALL_FINITE } Specials;
typedef enum { NEAREST_EVEN, NEAREST_AWAY, TOWARD_ZERO, DOWNWARD, UPWARD } Rounding;

typedef struct {
    const char *name;
    Kind kind;
    int bits, parts; /* f16x2 has two parts of 16 bits */
    int exponent_bits, fraction_bits, unused_low_bits;
    Specials specials;
} Type;

const Type *type_named(const char *name);
double float_from_bits(uint64_t bits, const Type *type);
uint64_t float_to_bits(double value, const Type *type, Rounding rounding, bool stays_finite);

static inline uint64_t low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

/* A register's bits above its type mean nothing, so every reader extends the value itself. */
static inline uint64_t extend(uint64_t bits, const Type *type) {
    uint64_t sign = type->kind == SIGNED ? 1ull << (type->bits - 1) : 0;
    return ((bits & low_bits(type->bits)) ^ sign) - sign;
}

/* ---- Addresses ---- */

typedef enum { GENERIC, GLOBAL, SHARED, LOCAL, CONSTANT, PARAMETER /* a kernel's; a function's are LOCAL */ } Space;

/* Where the generic address space shows the other spaces. No allocation lies this high. */
#define SHARED_WINDOW (0xF1ull << 48)
#define LOCAL_WINDOW (0xF2ull << 48)
#define PARAMETER_WINDOW (0xF3ull << 48)
#define VARIABLE_WINDOW (0xF4ull << 48) /* a module's .global and .const variables */

static inline uint64_t window_of(Space space) {
    static const uint64_t WINDOWS[] = {0, 0, SHARED_WINDOW, LOCAL_WINDOW, VARIABLE_WINDOW, PARAMETER_WINDOW};
    return WINDOWS[space];
}

/* ---- Instructions ---- */

/* Constants and special registers are registers too. These come first, and those with axes take three places. */
enum {
    ZERO, ONE, DISCARDED, CARRY, LANE_ID, WARP_ID, LANES_BELOW, DYNAMIC_SHARED_BASE,
    THREAD_ID, BLOCK_SIZE = THREAD_ID + 3, BLOCK_ID = BLOCK_SIZE + 3, GRID_SIZE = BLOCK_ID + 3,
    FIXED_REGISTERS = GRID_SIZE + 3,
};

enum { MOST_ELEMENTS = 8, MOST_OPERANDS = 8, FEWEST_OPERANDS = 5, MOST_TYPES = 5 };

/* A register, a vector {a, b}, a pair a|b, an address [a + offset] or a tile [map, {a, b}]. */
typedef struct {
    int32_t registers[MOST_ELEMENTS];
    int32_t offset;
    uint8_t count;
    bool is_negated, is_predicate, is_local;
} Operand;

/* The modifiers that an operation looks at while it runs. */
#define EACH_FLAG(X) \
    X(ftz) X(sat) X(satfinite) X(relu) X(NaN) X(abs) X(xorsign) X(cc) X(wrap) X(shiftamt) X(to) X(trans) \
    X(add) X(min) X(max) X(and) X(or) X(xor) X(inc) X(dec) X(exch) X(cas) X(block_scale) X(ue4m3) X(four_scales) \
    X(volatile) X(relaxed) X(acquire) X(to_integer) X(cache_hint) X(a_by_column) X(b_by_row)
#define FLAG_NUMBER(name) FLAG_##name,
enum { EACH_FLAG(FLAG_NUMBER) };
#define FLAG(name) (1ull << FLAG_##name)
#define HAS(instruction, name) (((instruction)->flags & FLAG(name)) != 0)

enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

/* What the scheduler does about an instruction. A COLLECTIVE one waits for the whole warp, and one FOR_MEMBERS for
 * the lanes that its last operand names. */
typedef enum { PLAIN, COLLECTIVE, FOR_MEMBERS, BRANCH, CALL, RETURN, EXIT, BARRIER, ARRIVAL } Flow;

typedef struct Warp Warp;
typedef struct Instruction Instruction;
typedef void Handler(Warp *warp, const Instruction *in);

struct Instruction {
    Handler *run, *run_rounded;
    Operand *operands; /* those past operand_count, up to FEWEST_OPERANDS, read as zero */
    const Type *types[MOST_TYPES];
    uint64_t flags;
    int guard, target, line;
    uint8_t operand_count, relations, flow, space, rounding;
    bool is_guard_negated;
};

/* A row of the instruction set. `name` has the modifiers that select the row, and `modifiers` those that it also takes. */
typedef enum { ANY_TYPE, INTEGERS, FLOATS } Domain;
typedef struct { const char *name; Domain domain; Handler *run; const char *modifiers; Flow flow; } Operation;

/* Each ends with an empty row. */
extern const Operation INTEGER_OPERATIONS[], FLOAT_OPERATIONS[], MOVE_OPERATIONS[], MEMORY_OPERATIONS[],
    WARP_OPERATIONS[], MATRIX_OPERATIONS[], TILE_OPERATIONS[], CONTROL_OPERATIONS[];

/* Fills in everything that the words of a mnemonic say. False if no operation takes them all. */
bool decode_mnemonic(Instruction *in, const char *const *words, int count);

Handler run_with_rounding, copy_parameter, call_vprintf, call_assertfail;

/* ---- Programs ---- */

typedef struct { int index; uint64_t bits; } Constant;

struct Program {
    Kernel *kernels;
    Instruction *code;
    Constant *constants;
    char *variables;
    int code_count, constant_count, register_count;
    uint32_t variable_bytes, local_bytes, static_shared_bytes;
    char lacks[160];
};

#endif
