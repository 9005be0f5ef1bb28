/* Memory and events that pass between processes, as torch.multiprocessing passes them. */
#include "sim.h"

#include <unistd.h>

typedef union { SharedMemory memory; char reserved[64]; } MemoryHandle;
typedef union { int pid; char reserved[64]; } EventHandle;

/* A process cannot open its own handles. */
static int check_opener(int owner) {
    if (driver_status() != OK) return driver_status();
    return owner == getpid() ? INVALID_CONTEXT : owner ? OK : INVALID_VALUE;
}

API int cudaIpcGetMemHandle(MemoryHandle *handle, const void *pointer) {
    *handle = (MemoryHandle){.reserved = {0}};
    return record(driver_status() ?: memory_export(pointer, &handle->memory));
}

API int cudaIpcOpenMemHandle(void **out, MemoryHandle handle) {
    enum { PEER_ACCESS_UNSUPPORTED = 217 };
    int status = check_opener(handle.memory.pid);
    if (status == OK && card_at(current_device)->index != handle.memory.card) status = PEER_ACCESS_UNSUPPORTED;
    return record(status ?: memory_import(out, &handle.memory, current_device));
}

API int cudaIpcCloseMemHandle(void *pointer) { return record(memory_close_import(pointer)); }

/* All work is finished by the time its call returns, so an event has nothing to tell another process. */
API int cudaIpcGetEventHandle(EventHandle *handle) {
    *handle = (EventHandle){.reserved = {0}};
    handle->pid = getpid();
    return OK;
}

API int cudaIpcOpenEventHandle(Event **event, EventHandle handle) {
    *event = NULL;
    return record(check_opener(handle.pid) ?: cudaEventCreate(event));
}
