/* Streams, events and graphs. Work is finished by the time its call returns, unless its stream is being captured. */
#include "sim.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { ILLEGAL_STATE = 401, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_UNMATCHED = 903 };
enum { NOT_CAPTURING, CAPTURING, INVALIDATED };
enum { MAX_STREAMS = 64 };

typedef struct Node {
    Work *run;
    struct Node *next;
    _Alignas(16) char data[];
} Node;

/* An executable graph is the graph itself, with one more reference. */
typedef struct Graph {
    Node *first, **end;
    size_t node_count;
    int references, device, state;
    uint64_t id;
    void *streams[MAX_STREAMS]; /* the first began the capture, and the others joined it through events */
    int stream_count;
    struct Graph *next;
} Graph;

struct Event {
    double ms;
    uint64_t capture_id;
};

static Graph *_Atomic captures;
static pthread_mutex_t capture_lock = PTHREAD_MUTEX_INITIALIZER;

static Graph *find_capture(const void *stream, uint64_t id) {
    if (!captures) return NULL;
    Graph *found = NULL;
    pthread_mutex_lock(&capture_lock);
    for (Graph *graph = captures; graph; graph = graph->next)
        for (int i = 0; i < graph->stream_count; i++)
            if (id ? graph->id == id : graph->streams[i] == stream) found = graph;
    pthread_mutex_unlock(&capture_lock);
    return found;
}

static Graph *capture_of(const void *stream) { return find_capture(stream, 0); }
static Graph *capture_behind(const Event *event) { return event->capture_id ? find_capture(NULL, event->capture_id) : NULL; }
API bool simgpu_has_captures(void) { return captures != NULL; }
bool is_captured(const void *stream) { return !is_dry_run && capture_of(stream); }

API int simgpu_enqueue(void *stream, Work *run, const void *data, size_t size) {
    Graph *graph = is_dry_run ? NULL : capture_of(stream);
    if (!graph) return run(data);
    if (graph->state == INVALIDATED) return CAPTURE_INVALIDATED;
    Node *node = calloc(1, sizeof *node + size);
    node->run = run;
    memcpy(node->data, data, size);
    pthread_mutex_lock(&capture_lock);
    *graph->end = node;
    graph->end = &node->next;
    graph->node_count++;
    pthread_mutex_unlock(&capture_lock);
    return OK;
}

/* Nobody can wait for work that is only being recorded, and trying to spoils the capture. */
static int wait_for(Graph *capture) {
    if (!capture || is_dry_run) return kernel_fault;
    capture->state = INVALIDATED;
    return CAPTURE_UNSUPPORTED;
}

/* ---- Streams ---- */

API int cudaStreamCreate(void **stream) { *stream = malloc(1); return OK; }
API int cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
API int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
API int cudaStreamDestroy(void *stream) { free(stream); return OK; }
API int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return OK; }
API int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return OK; }
API int cudaStreamSynchronize(void *stream) { return record(wait_for(capture_of(stream))); }
API int cudaStreamQuery(void *stream) { return cudaStreamSynchronize(stream); }
API int cudaDeviceSynchronize(void) { return record(wait_for(captures)); }
API int cuStreamSynchronize(void *stream) { return wait_for(capture_of(stream)); }
API int cuCtxSynchronize(void) { return wait_for(captures); }

/* ---- Events ---- */

API int cudaEventCreate(Event **event) { *event = calloc(1, sizeof **event); return OK; }
API int cudaEventCreateWithFlags(Event **event) { return cudaEventCreate(event); }
API int cudaEventDestroy(Event *event) { free(event); return OK; }
API int cudaEventSynchronize(const Event *event) { return record(event ? wait_for(capture_behind(event)) : INVALID_HANDLE); }
API int cudaEventQuery(const Event *event) { return cudaEventSynchronize(event); }
API int cudaEventElapsedTime(float *ms, const Event *start, const Event *end) { *ms = end->ms - start->ms; return OK; }

API int cudaEventRecord(Event *event, void *stream) {
    const Graph *capture = capture_of(stream);
    *event = (Event){now_ms(), capture ? capture->id : 0};
    return OK;
}

API int cudaEventRecordWithFlags(Event *event, void *stream) { return cudaEventRecord(event, stream); }

API int cudaStreamWaitEvent(void *stream, const Event *event) {
    if (!event) return record(INVALID_HANDLE);
    Graph *capture = capture_behind(event);
    if (!capture || capture_of(stream) == capture) return OK;
    if (!stream || capture_of(stream) || capture->stream_count == MAX_STREAMS) return record(wait_for(capture));
    pthread_mutex_lock(&capture_lock);
    capture->streams[capture->stream_count++] = stream;
    pthread_mutex_unlock(&capture_lock);
    return OK;
}

/* ---- Capture ---- */

NO_OP(cudaThreadExchangeStreamCaptureMode)

API int cudaStreamBeginCapture(void *stream) {
    static uint64_t last_id;
    if (!stream || capture_of(stream)) return record(stream ? ILLEGAL_STATE : CAPTURE_UNSUPPORTED);
    Graph *graph = malloc(sizeof *graph);
    pthread_mutex_lock(&capture_lock);
    *graph = (Graph){NULL, &graph->first, 0, 1, current_device, CAPTURING, ++last_id, {stream}, 1, captures};
    captures = graph;
    pthread_mutex_unlock(&capture_lock);
    return OK;
}

API int cudaGraphDestroy(Graph *graph) {
    if (--graph->references) return OK;
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        free(node);
    }
    free(graph);
    return OK;
}

API int cudaStreamEndCapture(void *stream, Graph **out) {
    Graph *graph = capture_of(stream);
    *out = NULL;
    if (!graph || graph->streams[0] != stream) return record(graph ? CAPTURE_UNMATCHED : ILLEGAL_STATE);
    pthread_mutex_lock(&capture_lock);
    for (Graph *other = captures; other; other = other->next)
        if (other->next == graph) other->next = graph->next;
    if (captures == graph) captures = graph->next;
    pthread_mutex_unlock(&capture_lock);
    if (graph->state == CAPTURING) *out = graph;
    else cudaGraphDestroy(graph);
    return record(*out ? OK : CAPTURE_INVALIDATED);
}

API int cudaStreamGetCaptureInfo_v2(void *stream, int *state, uint64_t *id, Graph **graph) {
    Graph *capture = capture_of(stream);
    *state = capture ? capture->state : NOT_CAPTURING;
    if (capture && id) *id = capture->id;
    if (capture && graph) *graph = capture;
    return OK;
}

/* Before CUDA 13, the function of this name has no fourth parameter. */
API int cudaStreamGetCaptureInfo(void *stream, int *state, uint64_t *id, Graph **graph) {
    return cudaStreamGetCaptureInfo_v2(stream, state, id, captures && runtime_version() >= 13000 ? graph : NULL);
}

API int cudaStreamIsCapturing(void *stream, int *state) { return cudaStreamGetCaptureInfo_v2(stream, state, NULL, NULL); }
API int cuStreamIsCapturing(void *stream, int *state) { return cudaStreamIsCapturing(stream, state); }

/* ---- Replay ---- */

API int cudaGraphInstantiate(Graph **executable, Graph *graph) { (*executable = graph)->references++; return OK; }
API int cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) { return cudaGraphInstantiate(executable, graph); }
API int cudaGraphExecDestroy(Graph *executable) { return cudaGraphDestroy(executable); }

API int cudaGraphGetNodes(const Graph *graph, void **nodes, size_t *count) {
    *count = graph->node_count;
    return nodes ? record(NOT_SUPPORTED) : OK;
}

API int cudaGraphLaunch(const Graph *graph, void *stream) {
    if (capture_of(stream)) return record(wait_for(capture_of(stream)));
    int status = kernel_fault, callers_device = current_device;
    current_device = graph->device;
    for (const Node *node = graph->first; node && status == OK; node = node->next) status = node->run(node->data);
    current_device = callers_device;
    return record(status);
}
