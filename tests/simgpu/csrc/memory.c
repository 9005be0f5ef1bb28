/* Device memory: plain, from cudaMallocAsync's pools, and mapped into reserved addresses.
 * It is host memory. When it is protected, its addresses lead nowhere and its bytes lie in a second range. */
#include "sim.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

typedef enum { PLAIN, POOLED, MAPPED, RESERVED, IMPORTED } Kind;

typedef struct Block {
    char *base;
    size_t size;
    char *host;
    int device;
    Kind kind;
    off_t offset; /* in the arena, if it lies there */
    struct Block *next;
} Block;

static Block *blocks, *reservations;
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;

/* One file in memory holds all of cudaMalloc's blocks, so that other processes can map any of them. */
static struct { int file, owner; off_t size; } arena;

static bool lies_in_arena(const Block *block) { return block->kind == PLAIN && block->device >= 0; }

/* ---- Blocks. The caller holds the lock. ---- */

static void add_block(Block **list, Block block) {
    block.next = *list;
    *list = malloc(sizeof block);
    **list = block;
}

static Block *block_at(Block *list, const void *pointer) {
    while (list && (uintptr_t)pointer - (uintptr_t)list->base >= list->size) list = list->next;
    return list;
}

/* Gives the block its addresses: those of `file` at its offset, or of new memory if `file` is -1. */
static bool map_block(Block **list, Block block, int file) {
    bool is_protected = machine()->protects_memory && (block.device >= 0 || block.kind == RESERVED);
    int access = block.kind == RESERVED ? PROT_NONE : PROT_READ | PROT_WRITE;
    block.host = mmap(NULL, block.size, access, file < 0 ? ANONYMOUS : MAP_SHARED, file, block.offset);
    if (block.host == MAP_FAILED) return false;
    block.base = is_protected ? mmap(NULL, block.size, PROT_NONE, ANONYMOUS, -1, 0) : block.host;
    if (block.base == MAP_FAILED) munmap(block.host, block.size);
    else add_block(list, block);
    return block.base != MAP_FAILED;
}

static size_t whole_pages(size_t size) { return (size + getpagesize() - 1) / getpagesize() * getpagesize(); }

static bool map_new_block(Block **list, size_t size, int device, Kind kind) {
    Block block = {.size = size, .device = device, .kind = kind};
    if (!lies_in_arena(&block)) return map_block(list, block, -1);
    if (!arena.owner) arena.file = memfd_create("simgpu", MFD_CLOEXEC), arena.owner = getpid();
    block.offset = arena.size;
    arena.size += whole_pages(size);
    return !ftruncate(arena.file, arena.size) && map_block(list, block, arena.file);
}

static void remove_block(Block **link) {
    Block *block = *link;
    *link = block->next;
    if (lies_in_arena(block) && arena.owner == getpid())
        fallocate(arena.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block->offset, whole_pages(block->size));
    if (block->kind == MAPPED) {
        mmap(block->host, block->size, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0);
    } else {
        munmap(block->host, block->size);
        if (block->base != block->host) munmap(block->base, block->size);
    }
    free(block);
}

/* ---- Looking up an address ---- */

/* One tensor may lie across many mapped pieces. */
static void join_neighbours(Allocation *found) {
    const Block *range = block_at(reservations, found->base), *piece;
    while (found->base > range->base && (piece = block_at(blocks, found->base - 1)))
        *found = (Allocation){piece->base, piece->size + found->size, piece->host, found->device};
    while (found->base + found->size < range->base + range->size && (piece = block_at(blocks, found->base + found->size)))
        found->size += piece->size;
}

API bool simgpu_find_allocation(const void *pointer, Allocation *found) {
    pthread_mutex_lock(&memory_lock);
    const Block *block = block_at(blocks, pointer);
    if (block) *found = (Allocation){block->base, block->size, block->host, block->device};
    if (block && block->kind == MAPPED) join_neighbours(found);
    pthread_mutex_unlock(&memory_lock);
    return block != NULL;
}

API void *simgpu_host_address(const void *pointer) {
    Allocation found;
    if (!machine()->protects_memory || !simgpu_find_allocation(pointer, &found)) return (void *)pointer;
    return found.host + ((const char *)pointer - found.base);
}

bool memory_find(const void *pointer, int *device) {
    Allocation found;
    if (!simgpu_find_allocation(pointer, &found)) return false;
    *device = found.device;
    return true;
}

/* ---- Plain and pooled allocations ---- */

static int allocate(void **out, size_t size, int device, Kind kind) {
    *out = NULL;
    if (!size) return OK;
    Card *card = card_at(device);
    pthread_mutex_lock(&memory_lock);
    bool fits = !card || size <= card->memory - card->used;
    if (fits && map_new_block(&blocks, size, device, kind)) {
        if (card) card->used += size;
        if (kind == POOLED && (card->pooled += size) > card->most_pooled) card->most_pooled = card->pooled;
        *out = blocks->base;
    }
    pthread_mutex_unlock(&memory_lock);
    return *out ? OK : OUT_OF_MEMORY;
}

int memory_allocate(void **out, size_t size, int device) { return allocate(out, size, device, PLAIN); }
int memory_allocate_pooled(void **out, size_t size, int device) { return allocate(out, size, device, POOLED); }

int memory_free(void *pointer) {
    if (!pointer) return OK;
    pthread_mutex_lock(&memory_lock);
    Block **link = &blocks;
    while (*link && ((*link)->base != pointer || ((*link)->kind != PLAIN && (*link)->kind != POOLED))) link = &(*link)->next;
    Block *block = *link;
    int status = block ? OK : INVALID_VALUE;
    if (block) {
        if (block->device >= 0) card_at(block->device)->used -= block->size;
        if (block->kind == POOLED) card_at(block->device)->pooled -= block->size;
        remove_block(link);
    }
    pthread_mutex_unlock(&memory_lock);
    return status;
}

API int cuMemAlloc_v2(void **out, size_t size) {
    if (driver_status() != OK) return driver_status();
    return size ? memory_allocate(out, size, current_device) : INVALID_VALUE;
}

API int cuMemFree_v2(void *pointer) { return memory_free(pointer); }

/* ---- Sharing with other processes ---- */

static uint64_t inode_of(int file) {
    struct stat status;
    return fstat(file, &status) ? 0 : status.st_ino;
}

int memory_export(const void *pointer, SharedMemory *shared) {
    pthread_mutex_lock(&memory_lock);
    const Block *block = block_at(blocks, pointer);
    bool can_share = block && lies_in_arena(block);
    if (can_share)
        *shared = (SharedMemory){arena.owner, arena.file, inode_of(arena.file), block->offset, block->size,
                                 card_at(block->device)->index};
    pthread_mutex_unlock(&memory_lock);
    return can_share ? OK : INVALID_VALUE;
}

int memory_import(void **out, const SharedMemory *shared, int device) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", shared->pid, shared->file);
    struct stat status;
    if (stat(path, &status) || status.st_ino != shared->inode) return INVALID_HANDLE; /* its owner has ended */
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return INVALID_HANDLE;
    pthread_mutex_lock(&memory_lock);
    Block block = {.size = shared->size, .device = device, .kind = IMPORTED, .offset = shared->offset};
    *out = map_block(&blocks, block, file) ? blocks->base : NULL;
    pthread_mutex_unlock(&memory_lock);
    close(file);
    return *out ? OK : OUT_OF_MEMORY;
}

int memory_close_import(void *pointer) {
    pthread_mutex_lock(&memory_lock);
    Block **link = &blocks;
    while (*link && ((*link)->base != pointer || (*link)->kind != IMPORTED)) link = &(*link)->next;
    int status = *link ? OK : INVALID_VALUE;
    if (*link) remove_block(link);
    pthread_mutex_unlock(&memory_lock);
    return status;
}

/* ---- Pools: a card's handle is its Card, and it keeps nothing that has been freed ---- */

enum { RESERVED_NOW = 5, RESERVED_HIGH, USED_NOW, USED_HIGH };

API int cudaDeviceGetDefaultMemPool(Card **pool, int device) { return (*pool = card_at(device)) ? OK : INVALID_DEVICE; }
API int cudaDeviceGetMemPool(Card **pool, int device) { return cudaDeviceGetDefaultMemPool(pool, device); }
API int cudaDeviceGetGraphMemAttribute(int device, int attribute, uint64_t *value) { *value = 0; return OK; }
NO_OP(cudaDeviceSetGraphMemAttribute)
NO_OP(cudaMemPoolSetAccess)
NO_OP(cudaMemPoolTrimTo)

API int cudaMemPoolGetAttribute(const Card *pool, int attribute, uint64_t *value) {
    if (attribute < RESERVED_NOW || attribute > USED_HIGH) return NOT_SUPPORTED;
    *value = attribute == RESERVED_NOW || attribute == USED_NOW ? pool->pooled : pool->most_pooled;
    return OK;
}

API int cudaMemPoolSetAttribute(Card *pool, int attribute) {
    if (attribute == RESERVED_HIGH || attribute == USED_HIGH) pool->most_pooled = pool->pooled;
    return OK;
}

/* ---- Virtual memory, behind torch's expandable segments. A handle's bytes last only while it is mapped. ---- */

enum { GRANULARITY = 2 << 20 };
typedef struct { int type, handle_types, location_type, device; } AllocationProperties;
typedef struct { size_t size; int device; } Handle;

API int cuMemGetAllocationGranularity(size_t *bytes) { *bytes = GRANULARITY; return OK; }

API int cuMemSetAccess(void *base, size_t size) {
    return mprotect(simgpu_host_address(base), size, PROT_READ | PROT_WRITE) ? INVALID_VALUE : OK;
}

API int cuMemAddressReserve(void **base, size_t size) {
    pthread_mutex_lock(&memory_lock);
    *base = map_new_block(&reservations, size, -1, RESERVED) ? reservations->base : NULL;
    pthread_mutex_unlock(&memory_lock);
    return *base ? OK : OUT_OF_MEMORY;
}

API int cuMemAddressFree(void *base, size_t size) {
    pthread_mutex_lock(&memory_lock);
    Block **link = &reservations;
    while (*link && (*link)->base != base) link = &(*link)->next;
    bool is_unused = *link && (*link)->size == size;
    for (const Block *block = blocks; block; block = block->next) is_unused &= (size_t)(block->base - (char *)base) >= size;
    if (is_unused) remove_block(link);
    pthread_mutex_unlock(&memory_lock);
    return is_unused ? OK : INVALID_VALUE;
}

API int cuMemCreate(Handle **handle, size_t size, const AllocationProperties *properties) {
    enum { FABRIC = 8 };
    Card *card = card_at(properties->device);
    if (!card || size % GRANULARITY) return card ? INVALID_VALUE : INVALID_DEVICE;
    if (properties->handle_types & FABRIC) return NOT_SUPPORTED;
    pthread_mutex_lock(&memory_lock);
    bool fits = size <= card->memory - card->used;
    if (fits) card->used += size;
    pthread_mutex_unlock(&memory_lock);
    if (!fits) return OUT_OF_MEMORY;
    *handle = malloc(sizeof **handle);
    **handle = (Handle){size, properties->device};
    return OK;
}

API int cuMemRelease(Handle *handle) {
    pthread_mutex_lock(&memory_lock);
    card_at(handle->device)->used -= handle->size;
    pthread_mutex_unlock(&memory_lock);
    free(handle);
    return OK;
}

API int cuMemMap(char *base, size_t size, size_t offset, const Handle *handle) {
    if (offset || size > handle->size) return INVALID_VALUE;
    pthread_mutex_lock(&memory_lock);
    const Block *range = block_at(reservations, base);
    if (range) add_block(&blocks, (Block){base, size, range->host + (base - range->base), handle->device, MAPPED});
    pthread_mutex_unlock(&memory_lock);
    return range ? OK : INVALID_VALUE;
}

API int cuMemUnmap(char *base, size_t size) {
    pthread_mutex_lock(&memory_lock);
    for (Block **link = &blocks, *block; (block = *link);) {
        if (block->kind == MAPPED && (size_t)(block->base - base) < size) remove_block(link);
        else link = &block->next;
    }
    pthread_mutex_unlock(&memory_lock);
    return OK;
}
