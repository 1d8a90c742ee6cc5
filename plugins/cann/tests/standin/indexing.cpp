// Operators that move and sort rows. A device does not check indices; here one out of range is a fault.
// They touch only the rows that are named, so only those must be live memory.
#include <algorithm>
#include <cstring>

#include "memory.h"
#include "tensors.h"

namespace {

Task move_rows(Tensor table, int64_t axis, Tensor index, Tensor rows, bool into_table) {
    expect(axis == 0 && table.is_dense() && rows.is_dense(), "only dense rows are modelled");
    expect((index.type == INT32 || index.type == INT64) && index.shape.size() == 1, "the index is not of integers");
    Dims wanted = table.shape;
    wanted[0] = index.shape[0];
    expect(rows.type == table.type && rows.type != INT4 && rows.shape == wanted, "the rows do not fit");
    return [=] {
        size_t size = table.bytes_of(table.count() / table.shape[0]);
        char *first = static_cast<char*>(table.data) + table.bytes_of(table.offset);
        char* row = rows.memory() + rows.bytes_of(rows.offset);
        for (float place : index.read()) {
            require(place >= 0 && place < table.shape[0], DEVICE_FAULT, "an index is out of range");
            char* slot = resolve(first + int64_t(place) * size, size + TAIL);
            memcpy(into_table ? slot : row, into_table ? row : slot, size);
            row += size;
        }
    };
}

Work select_columns(Tensor x, Tensor index, Tensor out) {
    expect((index.type == INT32 || index.type == INT64) && index.shape.size() == 1, "the index is not of integers");
    expect(x.is_float() && x.shape.size() == 2, "only the columns of a matrix of floats are modelled");
    expect(out.type == x.type && out.shape == Dims{x.shape[0], index.shape[0]}, "the result does not fit");
    return {{x, index}, {out}, [=] {
        Floats values = x.read(), columns = index.read(), results;
        for (auto row = values.begin(); row < values.end(); row += x.shape[1]) {
            for (float column : columns) {
                require(column >= 0 && column < x.shape[1], DEVICE_FAULT, "an index is out of range");
                results.push_back(row[int64_t(column)]);
            }
        }
        out.write(results);
    }};
}

}  // namespace

OPERATOR(IndexSelect, (Handle table, int64_t axis, Handle index, Handle out), (table, axis, index, out)) {
    if (axis == 1) return select_columns(tensor(table), tensor(index), tensor(out));
    Task run = move_rows(tensor(table), axis, tensor(index), tensor(out), false);
    return {{tensor(table).row(0), tensor(index)}, {tensor(out)}, run};
}

OPERATOR(InplaceIndexCopy, (Handle table, int64_t axis, Handle index, Handle rows), (table, axis, index, rows)) {
    Task run = move_rows(tensor(table), axis, tensor(index), tensor(rows), true);
    return {{tensor(rows), tensor(index)}, {tensor(table).row(0)}, run};
}

// A NaN counts as the largest value. Unless the sort is to be stable, ties come out in reverse.
OPERATOR(Sort, (Handle x_, bool stable, int64_t axis, bool descending, Handle values_, Handle indexes_),
         (x_, stable, axis, descending, values_, indexes_)) {
    Tensor x = tensor(x_), values = tensor(values_), indexes = tensor(indexes_);
    expect(x.type == FLOAT && axis + 1 == int64_t(x.shape.size()), "only float32 along the last axis is modelled");
    expect(values.type == x.type && indexes.type == INT64, "the results' types do not fit");
    expect(values.shape == x.shape && indexes.shape == x.shape, "the results' shapes do not fit");
    return {{x}, {values, indexes}, [=] {
        Floats given = x.read(), sorted(given.size()), order(given.size());
        auto less = [](float a, float b) { return a < b || (a == a && b != b); };
        for (size_t first = 0, count = x.shape.back(); first < given.size(); first += count) {
            float *row = &given[first], *places = &order[first];
            for (size_t i = 0; i < count; i++) places[i] = stable ? i : count - 1 - i;
            std::stable_sort(places, places + count, [&](int a, int b) {
                return descending ? less(row[b], row[a]) : less(row[a], row[b]);
            });
            for (size_t i = 0; i < count; i++) sorted[first + i] = row[int(places[i])];
        }
        values.write(sorted), indexes.write(order);
    }};
}
