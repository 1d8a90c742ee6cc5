#include "streams.h"

#include <vector>

namespace {

enum { GLOBAL_MODE, THREAD_LOCAL_MODE };

struct Context {
    int device, references, streams;
    bool ran_operators;
};

struct Graph {
    static constexpr const char* kind = "graphs";
    std::vector<Task> tasks;  // with the addresses and host arguments that they had at capture
    int device, running;
};

struct Stream {
    static constexpr const char* kind = "streams";
    Context* context;
    std::vector<Task> queue;
    std::vector<Graph*> replays;
    Graph* capture;
    bool global_capture, invalidated;
};

bool initialised;
int global_captures;
Context contexts[8];  // each device's default one
thread_local Context* current;
thread_local Stream* capturing;

Stream& own_stream(aclrtStream handle) {
    current_device();
    Stream& stream = follow<Stream>(handle);
    require(stream.context == current, FOREIGN_STREAM, "the stream belongs to another context");
    return stream;
}

void require_device(int device) {
    require(initialised, NOT_INITIALISED, "aclInit comes first");
    require(device >= 0 && device < number("devices"), BAD_DEVICE, "there is no such device");
}

void require_spare_stream() {
    if (number(Stream::kind) + number(Graph::kind) >= number("most streams")) {
        throw Failure{OUT_OF_STREAMS, "no stream is left", false};
    }
}

}  // namespace

int current_device() {
    require(current && current->references, NO_CONTEXT, "this thread has no context");
    return current->device;
}

void pin_context() { contexts[current_device()].ran_operators = true; }

void require_no_capture() {
    if (capturing) capturing->invalidated = true;
    require(!capturing && !global_captures, BARRED_BY_CAPTURE, "a capture bars this call");
}

void enqueue(aclrtStream handle, Task task) {
    Stream& stream = own_stream(handle);
    (stream.capture ? stream.capture->tasks : stream.queue).push_back(std::move(task));
}

API aclError aclInit(const char* config) {
    return guarded(__func__, [&] {
        require(!config, INVALID_PARAM, "there is no such configuration file");
        if (initialised) throw Failure{INITIALISED_TWICE, "it is initialised already", false};
        initialised = true;
    });
}

API const char* aclrtGetSocName() {
    int64_t chip = number("chip");
    return chip == 310 ? "Ascend310P3" : chip == 950 ? "Ascend950PR (stand-in)" : "Ascend910B3 (stand-in)";
}

API aclError aclrtGetDeviceCount(uint32_t* count) {
    return guarded(__func__, [&] { *count = number("devices"); });
}

API aclError aclrtSetDevice(int32_t device) {
    return guarded(__func__, [&] {
        require_device(device);
        current = &contexts[device];
        current->device = device;
        current->references++, number("device references")++;
    });
}

API aclError aclrtResetDevice(int32_t device) {
    return guarded(__func__, [&] {
        require_device(device);
        Context& context = contexts[device];
        require(context.references, NO_CONTEXT, "the device is not set");
        if (context.references == 1) {
            require(!context.ran_operators, INVALID_PARAM, "aclnn still points into the context's memory");
            require(!context.streams, INVALID_PARAM, "streams go before their device");
        }
        context.references--, number("device references")--;
    });
}

API aclError aclrtGetCurrentContext(aclrtContext* context) {
    return guarded(__func__, [&] { *context = &contexts[current_device()]; });
}

API aclError aclrtSetCurrentContext(aclrtContext context) {
    return guarded(__func__, [&] {
        auto* wanted = static_cast<Context*>(context);
        require(wanted >= contexts && wanted < std::end(contexts), INVALID_PARAM, "the handle is not a context");
        current = wanted;
        current_device();
    });
}

API aclError aclrtCreateStream(aclrtStream* handle) {
    return guarded(__func__, [&] {
        current_device();
        require_spare_stream();
        Stream* stream = make<Stream>();
        stream->context = current;
        current->streams++;
        *handle = stream;
    });
}

API aclError aclrtSynchronizeStream(aclrtStream handle) {
    return guarded(__func__, [&] {
        Stream& stream = own_stream(handle);
        stream.invalidated = stream.capture;
        require(!stream.capture, STREAM_CAPTURING, "the stream is being captured");
        for (Graph* graph : std::vector<Graph*>(std::move(stream.replays))) graph->running--;
        for (const Task& task : std::vector<Task>(std::move(stream.queue))) task();
    });
}

API aclError aclrtDestroyStream(aclrtStream handle) {
    return guarded(__func__, [&] {
        Stream& stream = own_stream(handle);
        require(stream.queue.empty() && !stream.capture, INVALID_PARAM, "the stream still has work");
        current->streams--;
        destroy<Stream>(handle);
    });
}

API aclError aclmdlRICaptureBegin(aclrtStream handle, aclmdlRICaptureMode mode) {
    return guarded(__func__, [&] {
        Stream& stream = own_stream(handle);
        require(!stream.capture, STREAM_CAPTURING, "the stream is being captured");
        require(int(mode) == GLOBAL_MODE || int(mode) == THREAD_LOCAL_MODE, INVALID_PARAM, "the mode is not modelled");
        require_spare_stream();
        stream.capture = make<Graph>();
        stream.capture->device = current->device;
        stream.global_capture = int(mode) == GLOBAL_MODE;
        global_captures += stream.global_capture;
        capturing = &stream;
    });
}

API aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI* result) {
    return guarded(__func__, [&] {
        Stream& stream = own_stream(handle);
        Graph* graph = stream.capture;
        require(graph, STREAM_NOT_CAPTURING, "the stream is not being captured");
        require(capturing == &stream, WRONG_THREAD, "a capture ends on the thread that began it");
        global_captures -= stream.global_capture;
        capturing = nullptr, stream.capture = nullptr;
        if (stream.invalidated || number("captures are invalidated")) {
            stream.invalidated = false;
            destroy<Graph>(graph);
            throw Failure{CAPTURE_INVALIDATED, "the capture was invalidated", false};
        }
        *result = graph;
    });
}

API aclError aclmdlRIExecuteAsync(aclmdlRI graph_handle, aclrtStream handle) {
    return guarded(__func__, [&] {
        Stream& stream = own_stream(handle);
        Graph& graph = follow<Graph>(graph_handle);
        require(graph.device == current->device, INVALID_PARAM, "the graph is another device's");
        graph.running++;
        stream.replays.push_back(&graph);
        stream.queue.push_back([&graph] {
            for (const Task& task : graph.tasks) task();
        });
    });
}

API aclError aclmdlRIDestroy(aclmdlRI graph) {
    return guarded(__func__, [&] {
        require(!follow<Graph>(graph).running, GRAPH_RUNNING, "the graph is still running");
        destroy<Graph>(graph);
    });
}
