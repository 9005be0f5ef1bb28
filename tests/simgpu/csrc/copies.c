/* Copies and fills, of the runtime and of the driver. The addresses tell the direction, as with cudaMemcpyDefault. */
#include "sim.h"

#include <string.h>

/* What this process has sent over the bus. */
API _Atomic uint64_t simgpu_bytes_to_card, simgpu_bytes_to_host;

typedef struct {
    char *host; /* NULL if the bytes run past the end of their allocation */
    bool is_on_card, is_pageable;
} Span;

static Span span_of(const void *pointer, size_t size) {
    Allocation found;
    if (!simgpu_find_allocation(pointer, &found)) return (Span){(char *)pointer, false, true};
    size_t offset = (const char *)pointer - found.base;
    return (Span){size <= found.size - offset ? found.host + offset : NULL, found.device >= 0, false};
}

/* A dry run ends where the host code would read what a kernel should have computed. */
static int copy_rows(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t rows) {
    if (!width || !rows) return OK;
    Span target = span_of(to, (rows - 1) * to_pitch + width), source = span_of(from, (rows - 1) * from_pitch + width);
    if ((target.is_on_card || source.is_on_card) && driver_status() != OK) return driver_status();
    if (is_dry_run) return target.is_on_card ? OK : NOT_SUPPORTED;
    if (!target.host || !source.host || width > to_pitch || width > from_pitch) return INVALID_VALUE;
    for (size_t row = 0; row < rows; row++) memmove(target.host + row * to_pitch, source.host + row * from_pitch, width);
    if (target.is_on_card && !source.is_on_card) simgpu_bytes_to_card += width * rows;
    if (source.is_on_card && !target.is_on_card) simgpu_bytes_to_host += width * rows;
    return OK;
}

static int fill(void *to, unsigned value, size_t count, size_t item_size) {
    if (is_dry_run || !count) return OK;
    Span target = span_of(to, count * item_size);
    if (!target.host || target.is_pageable) return INVALID_VALUE;
    if (item_size == 1) memset(target.host, value, count);
    else for (size_t i = 0; i < count; i++) memcpy(target.host + i * item_size, &value, item_size);
    return OK;
}

/* ---- On a stream ---- */

typedef struct { void *to; size_t to_pitch; const void *from; size_t from_pitch, width, rows; } Copy;
typedef struct { void *to; unsigned value; size_t count, item_size; } Fill;

static int run_copy(const void *data) {
    const Copy *work = data;
    return copy_rows(work->to, work->to_pitch, work->from, work->from_pitch, work->width, work->rows);
}

static int run_fill(const void *data) {
    const Fill *work = data;
    return fill(work->to, work->value, work->count, work->item_size);
}

static int copy_on(void *stream, void *to, const void *from, size_t size) {
    return simgpu_enqueue(stream, run_copy, &(Copy){to, size, from, size, size, 1}, sizeof(Copy));
}

static int fill_on(void *stream, Fill work) { return simgpu_enqueue(stream, run_fill, &work, sizeof work); }

/* ---- The runtime ---- */

API int cudaMemcpy(void *to, const void *from, size_t size) { return record(copy_on(NULL, to, from, size)); }
API int cudaMemset(void *to, int value, size_t size) { return record(fill(to, value, size, 1)); }

API int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
    return record(copy_on(stream, to, from, size));
}

API int cudaMemsetAsync(void *to, int value, size_t size, void *stream) {
    return record(fill_on(stream, (Fill){to, value, size, 1}));
}

API int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, void *stream) {
    return record(copy_on(stream, to, from, size));
}

API int cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t rows) {
    return record(copy_rows(to, to_pitch, from, from_pitch, width, rows));
}

API int cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t rows,
                          int kind, void *stream) {
    return record(simgpu_enqueue(stream, run_copy, &(Copy){to, to_pitch, from, from_pitch, width, rows}, sizeof(Copy)));
}

/* ---- The driver ---- */

#define COPY(name, async_name)                                                                                          \
    API int name(void *to, const void *from, size_t size) { return copy_on(NULL, to, from, size); }                     \
    API int async_name(void *to, const void *from, size_t size, void *stream) { return copy_on(stream, to, from, size); }

#define FILL(name, async_name, item_size)                                                                               \
    API int name(void *to, unsigned value, size_t count) { return fill(to, value, count, item_size); }                  \
    API int async_name(void *to, unsigned value, size_t count, void *stream) {                                          \
        return fill_on(stream, (Fill){to, value, count, item_size});                                                    \
    }

COPY(cuMemcpy, cuMemcpyAsync)
COPY(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2)
COPY(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2)
COPY(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2)
FILL(cuMemsetD8_v2, cuMemsetD8Async, 1)
FILL(cuMemsetD16_v2, cuMemsetD16Async, 2)
FILL(cuMemsetD32_v2, cuMemsetD32Async, 4)
