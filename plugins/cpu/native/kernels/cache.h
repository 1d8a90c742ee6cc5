// The paged KV cache. For each head, a block holds its keys as [dimension, token] and then its values as [token,
// dimension], with heads padded to whole vectors. Both of attention's products can then read contiguous rows.

enum { BLOCK_VECTORS = 4, BLOCK_TOKENS = BLOCK_VECTORS * LANES };

INLINE int padded_head(const Cache* cache) { return ceil_div(cache->head_size, LANES) * LANES; }

INLINE int item_bytes(const Cache* cache) { return cache->wide ? 4 : 2; }

// The address of one head's keys, or of its values, in block number `index` of a sequence's table.
INLINE uint8_t* cached(const Cache* cache, const Step* step, int sequence, int index, int head, bool values) {
  const int32_t* tables = cache->windowed ? step->window_tables : step->block_tables;
  const size_t block = tables[sequence * step->table_width + index];
  const size_t side = (block * cache->heads + head) * 2 + values;
  return step->caches[cache->index] + side * BLOCK_TOKENS * padded_head(cache) * item_bytes(cache);
}

static void store_kv_rows(const void* given, int first, int end) {
  const Job* job = given;
  const Step* step = job->step;
  const Cache* cache = &job->op->cache;
  for (int token = first, sequence = 0; token < end; ++token) {
    while (token >= step->starts[sequence + 1]) ++sequence;
    const int at = step->past_lengths[sequence] + token - step->starts[sequence], slot = at % BLOCK_TOKENS;
    for (int head = 0; head < cache->heads; ++head) {
      const float* x = job->op->x + ((size_t)token * cache->heads + head) * cache->head_size;
      uint8_t* side = cached(cache, step, sequence, at / BLOCK_TOKENS, head, job->op->is_values);
      for (int start = 0, size = item_bytes(cache); start < cache->head_size; start += LANES) {
        const Floats values = load_some(x + start, cache->head_size - start);
        uint8_t keys[sizeof values];
        uint8_t* items = job->op->is_values ? side + (slot * padded_head(cache) + start) * size : keys;
        cache->wide ? store(items, values) : store_halves(items, values);
        for (int i = 0; items == keys && i < LANES; ++i) {
          uint8_t* place = side + ((start + i) * BLOCK_TOKENS + slot) * size;
          cache->wide ? memcpy(place, keys + 4 * i, 4) : memcpy(place, keys + 2 * i, 2);
        }
      }
    }
  }
}
