/* A driver that only writes down what it is given. It builds with gcc, and with TinyCC for Windows. */
#include <stdio.h>
#include <string.h>

#ifdef _WIN32
#define API __declspec(dllexport) int
#else
#define API int
#endif

typedef unsigned long long u64;
typedef struct { int id, padding, value[16]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; u64 stream; Attribute *attributes; unsigned count; } Config;

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, CLUSTER_DIMENSION = 4, NON_PORTABLE = 14, SHARED_MODE = 17 };

static char notes[1 << 16], *end = notes;
static unsigned char sizes[256];
static u64 context, non_portable, limit = 1 << 20;
static int version = 13000;

#define NOTE(...) (end += sprintf(end, __VA_ARGS__))
#define HEX(value) NOTE(" %x:%08x", (unsigned)((u64)(value) >> 32), (unsigned)(value))
#define LIST(values, count) for (int i = 0; i < (count); i++) HEX((values)[i])

API take_notes(char *out) { strcpy(out, notes); *(end = notes) = 0; return 0; }
API expect_sizes(const char *given) { strcpy((char *)sizes, given); return 0; }
API pose_as(int given) { version = given; return 0; }

API cuGetErrorString(int status, const char **text) { *text = status == 1 ? "invalid argument" : "other"; return 0; }
API cuInit(unsigned flags) { return 0; }
API cuDeviceGetCount(int *count) { *count = 2; return 0; }
API cuDriverGetVersion(int *out) { *out = version; return 0; }
API cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
API cuDevicePrimaryCtxRetain(u64 *out, int device) { *out = 0x500000000ull + device; return 0; }
API cuCtxGetCurrent(u64 *out) { *out = context; return 0; }
API cuCtxSetCurrent(u64 given) { context = given; return 0; }
API cuCtxGetDevice(int *device) { *device = context & 0xff; return context ? 0 : INVALID_CONTEXT; }
API cuCtxGetLimit(u64 *out, int which) { *out = limit; return 0; }
API cuCtxSetLimit(int which, u64 value) { NOTE("limit %d", which); HEX(limit = value); return 0; }
API cuStreamIsCapturing(u64 stream, int *status) { *status = stream >> 32 != 0; return 0; }
API cuModuleUnload(u64 module) { NOTE("unload"); HEX(module); return 0; }
API cuFuncGetAttribute(int *out, int attribute, u64 function) { *out = 1024 + 8 * attribute; return 0; }
API cuFuncSetCacheConfig(u64 function, int config) { NOTE("cache %d\n", config); return 0; }

/* Card 1 is an sm_107, and card 0 an sm_90. Any other answer shows which attribute was asked for. */
API cuDeviceGetAttribute(int *out, int attribute, int device) {
    *out = attribute == 75 ? 9 + device : attribute == 76 ? 7 * device : attribute * 1000;
    return 0;
}

API cuFuncSetAttribute(u64 function, int attribute, int value) {
    if (attribute == SHARED_MODE && version <= 13010) return INVALID_VALUE;
    if (attribute == NON_PORTABLE) non_portable = function;
    else NOTE("set %d to %d\n", attribute, value);
    return 0;
}

API cuModuleLoadData(u64 *module, const char *image) {
    NOTE("load %.4s\n", image);
    *module = 0x600000001ull;
    return !context ? INVALID_CONTEXT : image[0] == '?' ? INVALID_VALUE : 0;
}

API cuModuleGetFunction(u64 *function, u64 module, const char *name) {
    NOTE("get %s\n", name);
    *function = module + 0x100000000ull;
    return 0;
}

/* Addresses below 2^32 are the host's own. Those with bit 40 are pinned, and the card has another address for them. */
API cuPointerGetAttribute(u64 *out, int attribute, u64 pointer) {
    *out = pointer >> 40 & 1 ? pointer + 0x1000 : pointer;
    return !context ? INVALID_CONTEXT : attribute != 3 || !(pointer >> 32) ? INVALID_VALUE : 0;
}

static void note_config(const Config *config) {
    LIST(config->grid, 3);
    LIST(config->block, 3);
    HEX(config->shared);
    HEX(config->stream);
    for (int id = 0; id < 32; id++)
        for (Attribute *each = config->attributes; each < config->attributes + config->count; each++)
            if (each->id == id) {
                NOTE(" attribute %d", id);
                LIST(each->value, id == CLUSTER_DIMENSION ? 3 : 1);
            }
}

API cuOccupancyMaxActiveClusters(int *out, u64 function, const Config *config) {
    HEX(function);
    note_config(config);
    *out = 7;
    return 0;
}

API cuLaunchKernelEx(const Config *config, u64 function, unsigned char **parameters, void *extra) {
    if (!context) return INVALID_CONTEXT;
    if (config->grid[1] > 65535 || extra) return INVALID_VALUE;
    NOTE("launch %d", function == non_portable);
    HEX(function);
    note_config(config);
    for (int index = 0; sizes[index]; index++) {
        NOTE(sizes[index] == 128 && (u64)parameters[index] % 64 ? " misaligned " : " ");
        for (int byte = 0; byte < sizes[index]; byte++) NOTE("%02x", parameters[index][byte]);
    }
    NOTE("\n");
    return 0;
}

API cuLaunchKernel(u64 function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                   unsigned shared, u64 stream, unsigned char **parameters, void *extra) {
    Config config = {{x, y, z}, {width, height, depth}, shared, stream, 0, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}

static int encode(unsigned char *map, int type, int rank, u64 address, u64 *shape, u64 *strides, unsigned *steps) {
    NOTE((u64)map % 64 ? " misaligned type %d" : " type %d", type);
    HEX(address);
    LIST(shape, rank);
    LIST(strides, rank - 1);
    LIST(steps, rank);
    NOTE("\n");
    for (int byte = 0; byte < 128; byte++) map[byte] = (byte + shape[0]) | 0x20;
    return address % 16 ? INVALID_VALUE : 0;
}

API cuTensorMapEncodeTiled(unsigned char *map, int type, int rank, u64 address, u64 *shape, u64 *strides, unsigned *box,
                           unsigned *steps, int interleave, int swizzle, int promotion, int fill) {
    NOTE("tiled %d %d %d %d", interleave, swizzle, promotion, fill);
    LIST(box, rank);
    return encode(map, type, rank, address, shape, strides, steps);
}

API cuTensorMapEncodeIm2col(unsigned char *map, int type, int rank, u64 address, u64 *shape, u64 *strides, int *lower,
                            int *upper, unsigned channels, unsigned pixels, unsigned *steps, int interleave,
                            int swizzle, int promotion, int fill) {
    NOTE("im2col %d %d %d %d %d %d", channels, pixels, interleave, swizzle, promotion, fill);
    LIST(lower, rank - 2);
    LIST(upper, rank - 2);
    return encode(map, type, rank, address, shape, strides, steps);
}
