/* The driver's launches: checked as a card checks them, computed by the interpreter of PTX, and logged. */
#include "modules.h"

#include <alloca.h>
#include <stdio.h>
#include <string.h>

int kernel_fault;

API int simgpu_kernel_fault(void) { return kernel_fault; }

typedef struct { int id; union { uint32_t sizes[3]; uint64_t room[8]; } value; } LaunchAttribute;

typedef struct {
    uint32_t grid[3], block[3], shared_bytes;
    void *stream;
    const LaunchAttribute *attributes;
    unsigned attribute_count;
} LaunchConfig;

static bool is_within_limits(const LaunchConfig *config, const Function *function, const Card *card) {
    const Kernel *kernel = function->kernel;
    uint32_t threads = config->block[0] * config->block[1] * config->block[2];
    for (int axis = 0; axis < 3; axis++) {
        if (!config->grid[axis] || config->grid[axis] > card_attribute(card, ATTR_GRID_X + axis)) return false;
        if (!config->block[axis] || config->block[axis] > card_attribute(card, ATTR_BLOCK_X + axis)) return false;
        if (kernel && kernel->required_block[axis] && kernel->required_block[axis] != config->block[axis]) return false;
    }
    if (kernel && kernel->most_threads && threads > kernel->most_threads) return false;
    return threads <= card_attribute(card, ATTR_THREADS_PER_BLOCK) && config->shared_bytes <= function->most_dynamic_shared;
}

static bool has_clusters(const LaunchConfig *config) {
    enum { CLUSTER_DIMENSION = 4 };
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const uint32_t *sizes = config->attributes[i].value.sizes;
        if (config->attributes[i].id == CLUSTER_DIMENSION && sizes[0] * sizes[1] * sizes[2] > 1) return true;
    }
    return false;
}

/* Parameters come one by one, or in `extra` as a buffer that is already laid out. */
static bool gather_parameters(char *to, const Kernel *kernel, void **each, void **extra) {
    enum { BUFFER_POINTER = 1 };
    for (int i = 0; each && i < kernel->parameter_count; i++)
        memcpy(to + kernel->parameters[i].offset, each[i], kernel->parameters[i].size);
    if (each || !kernel->parameter_count) return true;
    for (; extra && extra[0]; extra += 2)
        if ((intptr_t)extra[0] == BUFFER_POINTER) return memcpy(to, extra[1], kernel->parameter_bytes) != NULL;
    return false;
}

/* A kernel reaches its own card's memory and pinned memory. No card has access to another. */
static bool find_allocation(uint64_t address, Span *out) {
    Allocation found;
    if (!simgpu_find_allocation((void *)address, &found) || (found.device >= 0 && found.device != current_device)) return false;
    *out = (Span){(uintptr_t)found.base, found.size, found.host};
    return true;
}

/* A launch with its own copy of the parameters, so that a graph can repeat it. */
typedef struct {
    const Function *function;
    const char *not_computed;
    Launch launch;
    _Alignas(16) char parameters[];
} Prepared;

static void log_launch(const Function *function, int status, const char *not_computed) {
    char outcome[256] = "";
    if (not_computed) snprintf(outcome, sizeof outcome, ", \"computed\": false, \"why_not\": \"%s\"", not_computed);
    else if (status == OK) snprintf(outcome, sizeof outcome, ", \"computed\": true, \"fault\": %d", kernel_fault);
    log_event_with("launch", "driver", function->name, &function->image, status, outcome);
}

/* As on a card, a launch whose kernel faults has itself succeeded, and the calls after it fail. */
static int run_prepared(const void *data) {
    const Prepared *prepared = data;
    if (kernel_fault) return kernel_fault;
    Launch launch = prepared->launch;
    launch.parameters = (void *)prepared->parameters;
    Ending ending = prepared->not_computed ? FINISHED : ptx_run(prepared->function->kernel, &launch);
    if (ending != FINISHED) kernel_fault = ending;
    log_launch(prepared->function, OK, prepared->not_computed);
    return OK;
}

static int enqueue(const LaunchConfig *config, const Function *function, const char *not_computed, void **each, void **extra) {
    size_t size = sizeof(Prepared) + (not_computed ? 0 : function->kernel->parameter_bytes);
    Prepared *prepared = alloca(size);
    *prepared = (Prepared){function, not_computed, {.shared_bytes = config->shared_bytes, .find_allocation = find_allocation}};
    if (!not_computed && !gather_parameters(prepared->parameters, function->kernel, each, extra)) return INVALID_VALUE;
    memcpy(prepared->launch.grid, config->grid, sizeof config->grid);
    memcpy(prepared->launch.block, config->block, sizeof config->block);
    const Card *card = card_at(current_device);
    prepared->launch.most_resident_blocks = card->sm_count * card_attribute(card, ATTR_BLOCKS_PER_SM);
    return simgpu_enqueue(config->stream, run_prepared, prepared, size);
}

API int cuLaunchKernelEx(const LaunchConfig *config, const Function *function, void **each, void **extra) {
    const Card *card = card_at(current_device);
    if (!function || !card) return INVALID_VALUE;
    if (is_dry_run) return OK;
    int status = kernel_fault ?: is_within_limits(config, function, card) ? OK : INVALID_VALUE;
    const char *not_computed = function->not_computed ?: has_clusters(config) ? "clusters" : NULL;
    if (status == OK) status = enqueue(config, function, not_computed, each, extra);
    if (status != OK) log_launch(function, status, not_computed);
    return status;
}

API int cuLaunchKernel(const Function *function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t x, uint32_t y,
                       uint32_t z, uint32_t shared_bytes, void *stream, void **each, void **extra) {
    return cuLaunchKernelEx(&(LaunchConfig){{grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, stream}, function, each, extra);
}

API int cuLaunchCooperativeKernel(const Function *function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t x,
                                  uint32_t y, uint32_t z, uint32_t shared_bytes, void *stream, void **each) {
    return cuLaunchKernel(function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, each, NULL);
}
