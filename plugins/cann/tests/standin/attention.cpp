// Fused attention over paged KV, in the two versions that the chips have.
#include <cstring>

#include "tensors.h"

namespace {

constexpr int64_t NO_LIMIT = 2147483647;

// A sequence's keys or values up to a length. Whatever else lies in its blocks is read too.
Floats read_blocks(const Tensor& cache, const float* table, int64_t length) {
    Floats values;
    for (int64_t i = 0; i * cache.shape[1] < length; i++) {
        Floats block = cache.row(table[i]).read();
        values.insert(values.end(), block.begin(), block.end());
    }
    return values;
}

Work attention(Tensor q, Tensor k, Tensor v, Tensor mask, Dims lengths, Tensor tables, int64_t heads, int64_t kv_heads,
               float scale, int64_t block_size, Tensor out, Handle lse) {
    for (const Tensor& each : {q, k, v, out}) {
        expect(each.is_half() && each.type == q.type, "attention takes one 16-bit type");
        expect(each.is_dense(), "attention takes dense tensors");
    }
    expect(q.shape.size() == 4 && q.shape[2] == heads && out.shape == q.shape, "the queries do not fit");
    int64_t batch = q.shape[0], tokens = q.shape[1], size = q.shape[3], width = kv_heads * size;
    expect(heads <= 256 && heads % kv_heads == 0 && heads / kv_heads <= 64, "the number of heads is not supported");
    expect(size <= 512 && (tokens == 1 || size % 16 == 0), "the head size is not supported");
    expect(block_size > 0 && block_size <= 512 && block_size % (tokens == 1 ? 16 : 128) == 0,
           "the block size is not supported");
    expect(k.shape == Dims{k.shape[0], block_size, width} && v.shape == k.shape, "the keys or values do not fit");
    expect(width <= 65535, "a block's rows are too wide");
    expect(int64_t(lengths.size()) == batch, "paged KV needs a length for each sequence");
    int64_t all_blocks = 0, most_blocks = 0;
    for (int64_t length : lengths) {
        int64_t blocks = (length + block_size - 1) / block_size;
        all_blocks += blocks, most_blocks = std::max(most_blocks, blocks);
    }
    expect(all_blocks <= k.shape[0], "the cache has fewer blocks than the lengths add up to");
    expect(tables.type == INT32 && tables.shape == Dims{batch, most_blocks}, "the block tables do not fit");
    int64_t span = most_blocks * block_size;
    expect(mask.type == BOOL && mask.shape == Dims{batch, 1, tokens, span}, "the mask does not fit");
    std::vector<Tensor> outputs{out};
    if (lse) {
        outputs.push_back(tensor(lse));
        expect(outputs[1].type == FLOAT && outputs[1].shape == Dims{batch, heads, tokens, 1},
               "softmaxLse is not float32 of shape (B, N, S, 1)");
    }
    return {{q, k.row(0), v.row(0), mask, tables}, outputs, [=] {
        Floats log_sums(batch * heads * tokens);
        Floats queries = q.read(), hidden = mask.read(), blocks = tables.read(), scores(span), mixed(queries.size());
        for (int64_t sequence = 0; sequence < batch; sequence++) {
            Floats keys = read_blocks(k, &blocks[sequence * most_blocks], lengths[sequence]);
            Floats values = read_blocks(v, &blocks[sequence * most_blocks], lengths[sequence]);
            number("KV slots read") += lengths[sequence];
            for (int64_t index = sequence * tokens * heads; index < (sequence + 1) * tokens * heads; index++) {
                int64_t start = index % heads / (heads / kv_heads) * size;
                log_sums[(sequence * heads + index % heads) * tokens + index / heads % tokens] =
                    attend(&queries[index * size], &keys[start], &values[start], width, &hidden[index / heads * span],
                           lengths[sequence], size, scale, scores.data(), &mixed[index * size]);
            }
        }
        out.write(mixed);
        if (outputs.size() > 1) outputs[1].write(log_sums);
    }};
}

}  // namespace

// V5 puts seven more inputs after V2's, and two more settings after V2's.
#define INPUTS                                                                                                      \
    Handle query, Handle keys, Handle values, Handle shift, Handle mask, Handle lengths, Handle kv_lengths,         \
        Handle deq_scale1, Handle quant_scale1, Handle deq_scale2, Handle quant_scale2, Handle quant_offset2,       \
        Handle antiquant_scale, Handle antiquant_offset, Handle block_table, Handle query_padding,                  \
        Handle kv_padding, Handle key_scale, Handle key_offset, Handle value_scale, Handle value_offset,            \
        Handle key_prefix, Handle value_prefix, Handle prefix_length
#define SETTINGS                                                                                                    \
    int64_t heads, double scale, int64_t before, int64_t after, char *layout, int64_t kv_heads, int64_t sparse_mode, \
        int64_t precision, int64_t block_size, int64_t antiquant_mode, bool wants_lse, int64_t key_mode,            \
        int64_t value_mode
#define PLAN_ATTENTION                                                                                              \
    for (Handle option : {shift, lengths, deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2,        \
                          antiquant_scale, antiquant_offset, query_padding, kv_padding, key_scale, key_offset,      \
                          value_scale, value_offset, key_prefix, value_prefix, prefix_length}) {                    \
        expect(!option, "an optional tensor is not modelled");                                                      \
    }                                                                                                               \
    expect(wants_lse == bool(lse), "softmaxLse and its flag disagree");                                             \
    bool plain = !(sparse_mode | precision | antiquant_mode | key_mode | value_mode);                               \
    expect(plain && before == NO_LIMIT && after == NO_LIMIT && !strcmp(layout, "BSND"), "a mode is not modelled");  \
    return attention(tensor(query), only_tensor(keys), only_tensor(values), tensor(mask),                           \
                     follow<IntArray>(kv_lengths).values, tensor(block_table), heads, kv_heads, scale, block_size,  \
                     tensor(out), lse)

API int aclnnFusedInferAttentionScoreV2GetWorkspaceSize(INPUTS, SETTINGS, Handle out, Handle lse, uint64_t* size,
                                                        void** executor) {
    return plan(__func__, size, executor, [&] {
        expect(!is_950(), "the 950 does not have V2");
        PLAN_ATTENTION;
    });
}

API int aclnnFusedInferAttentionScoreV5GetWorkspaceSize(
    INPUTS, Handle query_rope, Handle key_rope, Handle key_rope_scale, Handle query_scale, Handle sinks,
    Handle query_start, Handle kv_start, SETTINGS, int64_t query_mode, int64_t shift_type, Handle out, Handle lse,
    uint64_t* size, void** executor) {
    return plan(__func__, size, executor, [&] {
        expect(is_950() || number("V5 serves every chip"), "only the 950 has V5");
        for (Handle option : {query_rope, key_rope, key_rope_scale, query_scale, sinks, query_start, kv_start}) {
            expect(!option, "an optional tensor is not modelled");
        }
        expect(!query_mode && !shift_type, "a mode is not modelled");
        PLAN_ATTENTION;
    });
}

API int aclnnFusedInferAttentionScoreV2(void* workspace, uint64_t size, void* executor, aclrtStream stream) {
    return launch(__func__, workspace, size, executor, stream);
}

API int aclnnFusedInferAttentionScoreV5(void* workspace, uint64_t size, void* executor, aclrtStream stream) {
    return launch(__func__, workspace, size, executor, stream);
}
