#include "tensors.h"

#include <cstring>
#include <string>

#include "memory.h"

namespace {

struct Executor {
    static constexpr const char* kind = "executors";
    std::string planner;
    Work work;
    uint64_t workspace_size;
    bool cached, asked_to_repeat;
};

// The element at which each run of neighbours starts. A dense tensor is one run.
Dims run_starts(const Tensor& t) {
    Dims starts{t.offset};
    size_t outer_axes = t.is_dense() ? 0 : t.shape.size() - (t.strides.back() == 1);
    for (size_t axis = 0; axis < outer_axes; axis++) {
        Dims finer;
        for (int64_t start : starts) {
            for (int64_t i = 0; i < t.shape[axis]; i++) finer.push_back(start + i * t.strides[axis]);
        }
        starts.swap(finer);
    }
    return starts;
}

struct Extent {
    uintptr_t start, end;
};

Extent with_tail(const void* data, size_t size) {
    return {uintptr_t(data), uintptr_t(data) + round_up(size, 32) + TAIL};
}

void require_apart(const Work& work, const void* workspace, uint64_t size) {
    std::vector<Extent> extents;
    if (size) extents.push_back(with_tail(workspace, size));
    for (const Tensor& t : work.outputs) extents.push_back(with_tail(t.data, t.bytes_of(t.storage)));
    size_t written = extents.size();
    for (const Tensor& t : work.inputs) extents.push_back(with_tail(t.data, t.bytes_of(t.storage)));
    for (size_t i = 0; i < written; i++) {
        for (size_t j = i + 1; j < extents.size(); j++) {
            bool apart = extents[i].end <= extents[j].start || extents[j].end <= extents[i].start;
            expect(apart, "an output overlaps another operand, or the tail of one");
        }
    }
}

template <class T>
void* create(const char* function, const std::function<T()>& describe) {
    T* created = nullptr;
    guarded(function, [&] {
        T described = describe();
        *(created = make<T>()) = std::move(described);
    });
    return created;
}

}  // namespace

int64_t Tensor::count() const {
    int64_t product = 1;
    for (int64_t size : shape) product *= size;
    return product;
}

size_t Tensor::bytes_of(int64_t elements) const {
    int wide = type == INT64 ? 64 : 32;
    return (elements * (type == INT4 ? 4 : type == INT8 || type == BOOL ? 8 : is_half() ? 16 : wide) + 7) / 8;
}

bool Tensor::is_dense() const {
    int64_t step = 1;
    for (size_t axis = shape.size(); axis--; step *= shape[axis]) {
        if (shape[axis] > 1 && strides[axis] != step) return false;
    }
    return true;
}

Tensor Tensor::transposed() const {
    Tensor swapped = *this;
    for (Dims* axes : {&swapped.shape, &swapped.strides}) std::swap(axes->back(), (*axes)[axes->size() - 2]);
    return swapped;
}

Tensor Tensor::row(int64_t index) const {
    require(index >= 0 && index < shape[0], DEVICE_FAULT, "an index is out of range");
    Dims inner(shape.begin() + 1, shape.end()), steps(strides.begin() + 1, strides.end());
    int64_t span = 1;
    for (size_t axis = 0; axis < inner.size(); axis++) span += (inner[axis] - 1) * steps[axis];
    return {inner, steps, type, 0, span, static_cast<char*>(data) + bytes_of(offset + index * strides[0])};
}

char* Tensor::memory() const {
    uintptr_t start = uintptr_t(data);
    return resolve(data, round_up(start + bytes_of(storage), 32) + TAIL - start);
}

Floats Tensor::read() const {
    Floats values(count());
    Dims starts = run_starts(*this);
    int64_t run = values.size() / starts.size();
    const char* stored = memory();
    for (size_t i = 0; i < starts.size(); i++) decode(type, stored, starts[i], run, &values[i * run]);
    return values;
}

void Tensor::write(const Floats& values) const {
    Dims starts = run_starts(*this);
    int64_t run = values.size() / starts.size();
    char* stored = memory();
    for (size_t i = 0; i < starts.size(); i++) encode(type, &values[i * run], run, stored, starts[i]);
}

Tensor tensor(Handle handle) { return follow<Tensor>(handle); }

Tensor only_tensor(Handle list) {
    expect(follow<TensorList>(list).tensors.size() == 1, "only a list of one tensor is modelled");
    return tensor(follow<TensorList>(list).tensors[0]);
}

int plan(const char* function, uint64_t* workspace_size, void** handle, const std::function<Work()>& check) {
    return guarded(function, [&] {
        pin_context();
        Work work = check();
        // Sizes that differ and are sometimes 0, as real ones are.
        *workspace_size = work.inputs.size() < 2 ? 0 : number("least workspace") + work.outputs[0].count() % 4099;
        Executor* executor = make<Executor>();
        *executor = {function, std::move(work), *workspace_size, bool(number("executors are cached")), false};
        *handle = executor;
    });
}

int launch(const char* function, void* workspace, uint64_t size, void* handle, aclrtStream stream) {
    return guarded(function, [&] {
        number("operator launches")++;
        Executor executor = std::move(follow<Executor>(handle));
        destroy<Executor>(handle);
        expect(!executor.asked_to_repeat, "launching a repeatable executor is not modelled");
        expect(executor.planner == std::string(function) + "GetWorkspaceSize", "the executor is another operator's");
        expect(size >= executor.workspace_size && (workspace || !size), "the workspace is too small");
        expect(uintptr_t(workspace) % 64 == 0, "the workspace is not aligned to 64 bytes");
        require_apart(executor.work, workspace, size);
        enqueue(stream, [workspace, size, run = std::move(executor.work.run)] {
            if (size) memset(resolve(workspace, round_up(size, 32) + TAIL), 0xFF, size);
            run();
        });
    });
}

API void* aclCreateTensor(const int64_t* shape, uint64_t rank, int type, const int64_t* strides, int64_t offset,
                          int format, const int64_t* storage, uint64_t storage_rank, void* data) {
    return create<Tensor>(__func__, [&] {
        expect(rank >= 1 && rank <= 8 && storage_rank == 1 && format == 2, "the rank or the format is not modelled");
        expect(data && uintptr_t(data) % 32 == 0, "the data is not aligned to 32 bytes");
        int64_t last = offset;
        for (uint64_t axis = 0; axis < rank; axis++) {
            expect(shape[axis] > 0, "an axis is empty");
            last += (shape[axis] - 1) * strides[axis];
        }
        expect(offset >= 0 && last < *storage, "the view leaves its storage");
        return Tensor{{shape, shape + rank}, {strides, strides + rank}, type, offset, *storage, data};
    });
}

API void* aclCreateScalar(void* value, int type) {
    return create<Scalar>(__func__, [&] {
        Scalar scalar;
        decode(type, value, 0, 1, &scalar.value);
        return scalar;
    });
}

API void* aclCreateIntArray(const int64_t* values, uint64_t count) {
    return create<IntArray>(__func__, [&] { return IntArray{{values, values + count}}; });
}

API void* aclCreateTensorList(const Handle* tensors, uint64_t count) {
    return create<TensorList>(__func__, [&] { return TensorList{std::vector<Handle>(tensors, tensors + count)}; });
}

API int aclDestroyTensor(Handle handle) {
    return guarded(__func__, [&] { destroy<Tensor>(handle); });
}

API int aclDestroyScalar(Handle handle) {
    return guarded(__func__, [&] { destroy<Scalar>(handle); });
}

API int aclDestroyIntArray(Handle handle) {
    return guarded(__func__, [&] { destroy<IntArray>(handle); });
}

API int aclDestroyTensorList(Handle handle) {
    return guarded(__func__, [&] {
        for (Handle each : follow<TensorList>(handle).tensors) destroy<Tensor>(each);
        destroy<TensorList>(handle);
    });
}

API int aclSetAclOpExecutorRepeatable(void* handle) {
    return guarded(__func__, [&] {
        Executor& executor = follow<Executor>(handle);
        executor.asked_to_repeat = true;
        if (executor.cached) throw Failure{561000, "a cached executor cannot be repeated", false};
    });
}

API int aclDestroyAclOpExecutor(void* handle) {
    return guarded(__func__, [&] {
        expect(follow<Executor>(handle).asked_to_repeat, "an ordinary executor is not destroyed by hand");
        destroy<Executor>(handle);
    });
}
