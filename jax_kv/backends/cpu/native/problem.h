// One call of attention, and the parts that it is cut into. Nothing here depends on the instruction set.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace jax_kv {

constexpr float kLog2E = 1.44269504F;  // Logits are kept in base 2, which spares each exponential a product.
constexpr float kFloor = -1e38F;       // A running maximum starts here: finite, so that no inf - inf arises.
constexpr int64_t kLineBytes = 64;     // A cache line, and the widest vector.
constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

enum class Format : uint8_t { kFloat32, kFloat16, kBfloat16, kInt8, kFp8 };

// One layer's keys and values where they lie. An entry is one head's key, or value, or both, for one token.
struct Store {
  Format format;
  const std::byte* keys;
  const std::byte* values;
  const float* key_scales;  // `scales_an_entry` apart; null unless quantised.
  const float* value_scales;
  const float* key_offsets;  // [B, K, offset_floats] or null: added to each key whose scale is negative.
  int64_t offset_floats;
  bool values_in_keys;   // MLA, whose values therefore have the keys' offsets too.
  const int32_t* table;  // [B, pages_a_row], which may hold anything; null gives row b page b.
  int64_t pages, pages_a_row, slots, scales_an_entry;
  int64_t dim, entry_bytes;                       // Of an entry, with the zeros that pad it.
  int64_t page_stride, head_stride, slot_stride;  // In entries.
};

// A query at `position` sees the keys at low .. high - 1. Traced numbers may be anything.
struct QueryRange {
  int32_t low, high, position;
};

// A row's queries among all the tokens.
struct Run {
  int64_t first, count;
};

// The arrays have B rows of T tokens. If the rows are packed, they have T tokens in all.
struct Problem {
  int64_t batch, tokens, heads, kv_heads, dim, value_dim;  // B, T, H, K, D, and the output's width
  Store store;
  const float* query;        // [B, T, H, D]
  const QueryRange* ranges;  // [B, T]
  const int32_t* runs;       // [B, 2] if the rows are packed, or else null.
  const int32_t* depths;     // [B, T]; null without a chunk mask.
  const uint32_t* words;     // [B, T, ceil(T / 32)]
  const float* slopes;       // [B, H]; null without ALiBi.
  float scale;
  float softcap;  // 0 for none.
  float* out;     // [B, T, H, value_dim]
  float* lse;     // [B, T, H]

  int64_t group() const { return heads / kv_heads; }

  Run run(int64_t row) const {
    if (!runs) return {row * tokens, tokens};
    const int64_t first = std::clamp<int64_t>(runs[2 * row], 0, tokens);
    return {first, std::clamp<int64_t>(runs[2 * row + 1], 0, tokens - first)};
  }
};

// Queries that read the same keys. A key/value head has `group` queries for each token, token by token.
struct Tile {
  const Problem* problem;
  int64_t row, first_token, kv_head, first_query, queries;

  int64_t token(int64_t nth) const { return first_token + (first_query + nth) / problem->group(); }
  int64_t head(int64_t nth) const {
    return kv_head * problem->group() + (first_query + nth) % problem->group();
  }
  int64_t index(int64_t nth) const { return token(nth) * problem->heads + head(nth); }  // Into [B, T, H].

  // The offset of the tile's keys, and that of its values. Each is null if there is none.
  const float* key_offset() const {
    const Store& store = problem->store;
    if (!store.key_offsets) return nullptr;
    return store.key_offsets + (row * problem->kv_heads + kv_head) * store.offset_floats;
  }
  const float* value_offset() const { return problem->store.values_in_keys ? key_offset() : nullptr; }
};

// A query as a kernel sees it: positions count from the first key of its split.
struct Query {
  const float* features;
  int32_t low, high;
  float position, slope;
};

// A tile over a run of its keys: what a thread takes at a time.
struct Split {
  Tile tile;
  int64_t first_key, keys;

  Query query(int64_t nth) const {
    const Problem& problem = *tile.problem;
    const QueryRange& range = problem.ranges[tile.token(nth)];
    const auto inside = [&](int64_t key) {
      return static_cast<int32_t>(std::clamp<int64_t>(key - first_key, 0, keys));
    };
    const float slope = problem.slopes ? problem.slopes[tile.row * problem.heads + tile.head(nth)] : 0;
    return {problem.query + tile.index(nth) * problem.dim, inside(range.low), inside(range.high),
            static_cast<float>(range.position - first_key), slope * kLog2E};
  }
};

// The state in which a split leaves its online softmax. It views `floats(tile)` aligned numbers.
class Partial {
 public:
  static int64_t floats(const Tile& tile) { return tile.queries * stride(tile); }

  Partial(const Tile& tile, float* memory) : memory_(memory), stride_(stride(tile)) {}

  float& row_max(int64_t nth) const { return memory_[nth * stride_]; }
  float& row_sum(int64_t nth) const { return memory_[nth * stride_ + 1]; }
  float* acc(int64_t nth) const { return memory_ + nth * stride_ + kLineFloats; }  // Padded to cache lines.

 private:
  static int64_t stride(const Tile& tile) {
    return kLineFloats + round_up(tile.problem->value_dim, kLineFloats);
  }

  float* memory_;
  int64_t stride_;
};

// `Tiles` in backend.py, which explains each.
struct Tiles {
  int64_t few_queries, split_keys, thread_work;
};

// kernel.cc, as compiled for one instruction set.
struct Kernel {
  const char* name;
  int64_t tile_queries;
  int64_t (*scratch_floats)(int64_t dim);  // For the wider of a key and a value.
  void (*attend)(const Split& split, const Tiles& tiles, float* scratch, const Partial& partial);
};

}  // namespace jax_kv
