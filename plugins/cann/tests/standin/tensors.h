// aclnn's descriptors, and the two phases of an operator.
#pragma once

#include <vector>

#include "numerics.h"
#include "streams.h"

using Dims = std::vector<int64_t>;
using Floats = std::vector<float>;

struct Tensor {
    static constexpr const char* kind = "tensors";
    Dims shape, strides;
    int type;
    int64_t offset, storage;
    void* data;

    int64_t count() const;
    size_t bytes_of(int64_t elements) const;
    bool is_half() const { return type == FLOAT16 || type == BF16; }
    bool is_float() const { return type == FLOAT || is_half(); }
    bool is_dense() const;
    Tensor transposed() const;  // in its last two axes
    Tensor row(int64_t index) const;  // of a tensor whose rows do not interleave; only that row need be live memory
    char* memory() const;  // as the host has it, if it is still live, tail and all
    Floats read() const;
    void write(const Floats& values) const;
};

struct Scalar {
    static constexpr const char* kind = "scalars";
    float value;
};

struct IntArray {
    static constexpr const char* kind = "int arrays";
    Dims values;
};

struct TensorList {
    static constexpr const char* kind = "tensor lists";
    std::vector<const void*> tensors;
};

// What an operator's first phase leaves for its second.
struct Work {
    std::vector<Tensor> inputs, outputs;
    Task run;
};

using Handle = const void*;

// A copy, since the caller may destroy the descriptor while the work is queued or captured.
Tensor tensor(Handle handle);

Tensor only_tensor(Handle list);

inline bool is_950() { return number("chip") == 950; }

inline void expect(bool condition, const char* rule) { require(condition, BAD_ARGUMENT, rule); }

int plan(const char* function, uint64_t* workspace_size, void** executor, const std::function<Work()>& check);
int launch(const char* function, void* workspace, uint64_t size, void* executor, aclrtStream stream);

// Defines both phases. The body that follows checks the arguments, and returns the Work.
#define UNWRAP(...) __VA_ARGS__
#define OPERATOR(name, parameters, arguments)                                                           \
    static Work check##name parameters;                                                                 \
    API int aclnn##name##GetWorkspaceSize(UNWRAP parameters, uint64_t* size, void** executor) {         \
        return plan(__func__, size, executor, [&] { return check##name arguments; });                   \
    }                                                                                                   \
    API int aclnn##name(void* workspace, uint64_t size, void* executor, aclrtStream stream) {           \
        return launch(__func__, workspace, size, executor, stream);                                     \
    }                                                                                                   \
    static Work check##name parameters
