/* An interpreter of PTX, as the driver sees it. It follows NVIDIA's manual, "Parallel Thread Execution ISA". */
#ifndef SIMGPU_PTX_H
#define SIMGPU_PTX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Program Program;
typedef struct { uint32_t offset, size; } Parameter;

typedef struct Kernel {
    char *name;
    Program *program;
    int entry; /* its first instruction */
    Parameter *parameters;
    int parameter_count;
    uint32_t parameter_bytes;
    uint32_t required_block[3], most_threads; /* zero where the kernel does not say */
    struct Kernel *next;
} Kernel;

/* Addresses from `base` on, which the host finds at `host`. */
typedef struct { uint64_t base, size; char *host; } Span;

typedef struct {
    uint32_t grid[3], block[3], shared_bytes;
    char *parameters; /* laid out as Kernel.parameters says */
    int most_resident_blocks;
    bool (*find_allocation)(uint64_t address, Span *out);
} Launch;

/* What the 128 opaque bytes of a CUtensorMap hold here. The fields are coded as for PTX's tensormap.replace. */
enum { MOST_AXES = 5 };
typedef struct {
    uint64_t address, unused; /* Triton clears a bit of the second word */
    uint64_t strides[MOST_AXES];
    uint32_t sizes[MOST_AXES], box[MOST_AXES];
    uint8_t steps[MOST_AXES], last_axis, type, interleave, swizzle, fills_with_nan, padding[22];
} TensorMap;
_Static_assert(sizeof(TensorMap) == 128, "the size of a CUtensorMap");

/* How a launch ended. The values are CUDA's error codes. */
typedef enum {
    FINISHED = 0,
    ILLEGAL_ADDRESS = 700,
    ASSERTION_FAILED = 710,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
} Ending;

/* The text must be PTX that ptxas accepts. */
Program *ptx_read(const char *text);
void ptx_free(Program *program);
const Kernel *ptx_kernel(const Program *program, const char *name);

/* The first thing in the program that the interpreter lacks, or NULL. Such a program must not be run. */
const char *ptx_lacks(const Program *program);

Ending ptx_run(const Kernel *kernel, const Launch *launch);

#endif
