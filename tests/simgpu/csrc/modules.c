/* The driver's modules and their functions. */
#include "modules.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Image image;
    Program *program;
    char *cubin; /* NULL if PTX was loaded */
} Module;

/* Reads the target of a cubin or of PTX text; arch stays 0 if it is neither. */
static Image identify(const char *data) {
    Image image = {0};
    if (!strncmp(data, ELFMAG, SELFMAG)) {
        const Elf64_Ehdr *elf = (const Elf64_Ehdr *)data;
        int shift = elf->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
        if (elf->e_machine == EM_CUDA) image.arch = elf->e_flags >> shift & 0xff;
        return image;
    }
    const char *version = strstr(data, ".version "), *target = strstr(data, ".target ");
    int major, minor;
    if (version && target && sscanf(version, ".version %d.%d", &major, &minor) == 2) {
        image.ptx_version = major * 10 + minor;
        sscanf(target, ".target sm_%d%c", &image.arch, &image.suffix);
    }
    return image;
}

static bool computes_kernels(void) { return strcmp(getenv("SIMGPU_KERNELS") ?: "1", "0"); }

static Program *read_and_free(char *ptx) {
    Program *program = ptx ? ptx_read(ptx) : NULL;
    free(ptx);
    return program;
}

API int cuModuleLoadData(Module **out, const char *data) {
    const Card *card = card_at(current_device);
    if (!card) return NO_DEVICE;
    Image image = identify(data);
    int status = image.arch ? image_check(&image, card) : INVALID_IMAGE;
    if (image.ptx_version && status == OK) status = jit_compile(data, card);
    char *cubin = NULL;
    if (!image.ptx_version && status == OK && !(cubin = copy_cubin(data))) status = INVALID_IMAGE;
    log_event("load", "driver", "", &image, status);
    if (status != OK) return status;
    Module *module = *out = malloc(sizeof *module);
    *module = (Module){image, cubin ? read_and_free(ptx_in_cubin(cubin)) : ptx_read(data), cubin};
    return OK;
}

API int cuModuleLoadDataEx(Module **module, const char *data) { return cuModuleLoadData(module, data); }

API int cuModuleLoad(Module **module, const char *path) {
    enum { FILE_NOT_FOUND = 301 };
    size_t size;
    char *data = read_file(path, &size);
    if (!data) return FILE_NOT_FOUND;
    bool is_cut_short = !strncmp(data, ELFMAG, SELFMAG) && size < cubin_size(data);
    int status = is_cut_short ? INVALID_IMAGE : cuModuleLoadData(module, data);
    free(data);
    return status;
}

API int cuModuleUnload(Module *module) {
    if (!module) return INVALID_VALUE;
    if (module->program) ptx_free(module->program);
    free(module->cubin);
    free(module);
    return OK;
}

API int cuModuleGetFunction(Function **out, Module *module, const char *name) {
    if (!module->program) module->program = read_and_free(ptx_in_triton_cache(module->cubin, name));
    const Kernel *kernel = module->program ? ptx_kernel(module->program, name) : NULL;
    const char *not_computed = module->program ? ptx_lacks(module->program) : "no PTX";
    if (!kernel && !not_computed) return NOT_FOUND;
    if (!computes_kernels()) not_computed = "switched off";
    Function *function = *out = malloc(sizeof *function + strlen(name) + 1);
    *function = (Function){module->image, kernel, not_computed, card_attribute(card_at(current_device), ATTR_SHARED_PER_BLOCK)};
    strcpy(function->name, name);
    return OK;
}

enum { MAX_THREADS = 0, REGISTERS = 4, MAX_DYNAMIC_SHARED = 8, LAST_ATTRIBUTE = 15 };

API int cuFuncGetAttribute(int *value, int attribute, const Function *function) {
    if (attribute == MAX_DYNAMIC_SHARED) *value = function->most_dynamic_shared;
    else *value = attribute == MAX_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0;
    return OK;
}

API int cuFuncSetAttribute(Function *function, int attribute, int value) {
    if (attribute != MAX_DYNAMIC_SHARED) return attribute > LAST_ATTRIBUTE ? INVALID_VALUE : OK;
    if (value > card_at(current_device)->shared_optin) return INVALID_VALUE;
    function->most_dynamic_shared = value;
    return OK;
}

API int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 2; return OK; }
API int cuOccupancyMaxActiveClusters(int *clusters) { *clusters = 2; return OK; }
NO_OP(cuFuncSetCacheConfig)
