/* The driver's launches: checked as a card checks them, computed by the interpreter of PTX, and logged. */
#include "modules.h"

#include <stdio.h>
#include <string.h>

int kernel_fault;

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

static int compute(const LaunchConfig *config, const Kernel *kernel, const Card *card, void **each, void **extra) {
    _Alignas(16) char parameters[kernel->parameter_bytes + 1];
    if (!gather_parameters(parameters, kernel, each, extra)) return INVALID_VALUE;
    Launch launch = {.shared_bytes = config->shared_bytes, .parameters = parameters, .find_allocation = find_allocation};
    memcpy(launch.grid, config->grid, sizeof launch.grid);
    memcpy(launch.block, config->block, sizeof launch.block);
    launch.most_resident_blocks = card->sm_count * card_attribute(card, ATTR_BLOCKS_PER_SM);
    Ending ending = ptx_run(kernel, &launch);
    if (ending != FINISHED) kernel_fault = ending;
    return OK;
}

static void log_launch(const Function *function, int status, const char *not_computed) {
    char outcome[256] = "";
    if (not_computed) snprintf(outcome, sizeof outcome, ", \"computed\": false, \"why_not\": \"%s\"", not_computed);
    else if (status == OK) snprintf(outcome, sizeof outcome, ", \"computed\": true, \"fault\": %d", kernel_fault);
    log_event_with("launch", "driver", function->name, &function->image, status, outcome);
}

/* As on a card, a launch whose kernel faults has itself succeeded, and the calls after it fail. */
API int cuLaunchKernelEx(const LaunchConfig *config, const Function *function, void **each, void **extra) {
    const Card *card = card_at(current_device);
    if (!function || !card) return INVALID_VALUE;
    if (is_dry_run) return OK;
    int status = kernel_fault ?: is_within_limits(config, function, card) ? OK : INVALID_VALUE;
    const char *not_computed = function->not_computed ?: has_clusters(config) ? "clusters" : NULL;
    if (status == OK && !not_computed) status = compute(config, function->kernel, card, each, extra);
    log_launch(function, status, not_computed);
    return status;
}

API int cuLaunchKernel(const Function *function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t x, uint32_t y,
                       uint32_t z, uint32_t shared_bytes, void *stream, void **each, void **extra) {
    return cuLaunchKernelEx(&(LaunchConfig){{grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes}, function, each, extra);
}

API int cuLaunchCooperativeKernel(const Function *function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t x,
                                  uint32_t y, uint32_t z, uint32_t shared_bytes, void *stream, void **each) {
    return cuLaunchKernel(function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, each, NULL);
}
