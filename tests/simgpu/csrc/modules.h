/* What the driver's handles of modules and functions point to. */
#ifndef SIMGPU_MODULES_H
#define SIMGPU_MODULES_H

#include "sim.h"

#include "../ptx/ptx.h"

typedef struct {
    Image image;
    const Kernel *kernel;    /* NULL without PTX, or if the interpreter could not read as far */
    const char *not_computed; /* why not, or NULL */
    int most_dynamic_shared;
    char name[];
} Function;

/* cubins.c. The caller frees what these return, which is NULL if there is no such file, whole cubin or PTX. */
char *read_file(const char *path, size_t *size);
size_t cubin_size(const char *cubin);
char *copy_cubin(const char *data);
char *ptx_in_cubin(const char *cubin);
char *ptx_in_triton_cache(const char *cubin, const char *kernel_name);

#endif
