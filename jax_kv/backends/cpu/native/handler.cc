// What the library exports: an XLA FFI handler, which turns buffers into problems. Its caller, backend.py,
// guarantees the shapes. The numbers in the buffers are not trusted.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "dispatch.h"
#include "problem.h"
#include "schedule.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jax_kv {
namespace {

namespace ffi = xla::ffi;

// `vmap` puts the same number of axes in front of every buffer's own, of size 1 where it is not mapped.
// An instance is one index along those axes. An argument that was not given comes as an empty buffer.
class Instance {
 public:
  Instance(ffi::Span<const int64_t> mapped, int64_t index) : mapped_(mapped), index_(index) {}

  int64_t size(const ffi::AnyBuffer& buffer, size_t axis) const {
    return buffer.dimensions()[mapped_.size() + axis];
  }

  template <class Element>
  Element* data(const ffi::AnyBuffer& buffer) const {
    if (buffer.element_count() == 0) return nullptr;
    int64_t offset = 0;
    int64_t count = 1;
    int64_t rest = index_;
    for (size_t axis = mapped_.size(); axis-- > 0; rest /= mapped_[axis]) {
      offset += rest % buffer.dimensions()[axis] * count;
      count *= buffer.dimensions()[axis];
    }
    const int64_t bytes = static_cast<int64_t>(buffer.size_bytes()) / count;
    return reinterpret_cast<Element*>(static_cast<std::byte*>(buffer.untyped_data()) + offset * bytes);
  }

 private:
  ffi::Span<const int64_t> mapped_;
  int64_t index_;
};

// cache/spec.py keeps fp8, and on older versions of JAX bf16, as unsigned integers.
std::optional<Format> format_of(ffi::DataType type) {
  switch (type) {
    case ffi::F32: return Format::kFloat32;
    case ffi::F16: return Format::kFloat16;
    case ffi::BF16:
    case ffi::U16: return Format::kBfloat16;
    case ffi::S8: return Format::kInt8;
    case ffi::U8: return Format::kFp8;
    default: return std::nullopt;
  }
}

// `Store` in storage.py describes the arrays and their layouts. `value_start` is negative unless keys and
// values are joined.
Store store_of(const Instance& instance, Format format, ffi::AnyBuffer keys, ffi::AnyBuffer values,
               ffi::AnyBuffer scales, ffi::AnyBuffer offsets, ffi::AnyBuffer layer, ffi::AnyBuffer table,
               int64_t value_start) {
  Store store{};
  store.format = format;
  store.keys = instance.data<std::byte>(keys);
  store.values = instance.data<std::byte>(values);
  store.table = instance.data<int32_t>(table);
  store.pages = instance.size(keys, 0);
  store.pages_a_row = store.table ? instance.size(table, 1) : 1;
  store.dim = keys.dimensions().back();
  store.entry_bytes = store.dim * static_cast<int64_t>(ffi::ByteWidth(keys.element_type()));
  const int64_t kv_heads = instance.size(keys, 2);
  const auto* layer_index = instance.data<int32_t>(layer);
  if (!layer_index) {
    store.slots = instance.size(keys, 1);
    store.page_stride = store.slots * kv_heads;
    store.head_stride = 1;
    store.slot_stride = kv_heads;
    return store;
  }
  store.slots = instance.size(keys, 3);
  const int64_t plane = kv_heads * store.slots;
  const int64_t planes = instance.size(keys, 1);
  store.page_stride = planes * plane;
  store.head_stride = store.slots;
  store.slot_stride = 1;
  const bool joined = value_start >= 0;
  const int64_t planes_a_layer = joined ? 1 : 2;
  const int64_t first =
      planes_a_layer * std::clamp<int64_t>(*layer_index, 0, planes / planes_a_layer - 1) * plane;
  store.keys += first * store.entry_bytes;
  store.values += first * store.entry_bytes +
                  (joined ? value_start * store.entry_bytes / store.dim : plane * store.entry_bytes);
  if (const auto* all_scales = instance.data<float>(scales)) {
    store.scales_an_entry = scales.dimensions().back();
    store.key_scales = all_scales + first * store.scales_an_entry;
    store.value_scales = store.key_scales + (joined ? store.scales_an_entry - 1 : plane);
    store.key_offsets = instance.data<float>(offsets);
    store.offset_floats = offsets.dimensions().back();
    store.values_in_keys = value_start == 0;
  }
  return store;
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer query, ffi::AnyBuffer keys, ffi::AnyBuffer values,
                  ffi::AnyBuffer scales, ffi::AnyBuffer offsets, ffi::AnyBuffer layer, ffi::AnyBuffer table,
                  ffi::AnyBuffer ranges, ffi::AnyBuffer runs, ffi::AnyBuffer depths, ffi::AnyBuffer words,
                  ffi::AnyBuffer scale, ffi::AnyBuffer softcap, ffi::AnyBuffer slopes,
                  std::string_view instruction_set, int64_t value_start, int64_t few_queries,
                  int64_t split_keys, int64_t thread_work, ffi::Result<ffi::AnyBuffer> out,
                  ffi::Result<ffi::AnyBuffer> lse) try {
  const auto& kernels = runnable_kernels();
  const auto kernel = std::find_if(kernels.begin(), kernels.end(),
                                   [&](const Kernel* each) { return each->name == instruction_set; });
  if (kernel == kernels.end()) {
    return ffi::Error::InvalidArgument("This program was compiled for a processor with " +
                                       std::string(instruction_set) + ".");
  }
  const std::optional<Format> format = format_of(keys.element_type());
  if (!format) return ffi::Error::InvalidArgument("The CPU kernel does not know the cache's number format.");

  const auto mapped = out->dimensions().first(out->dimensions().size() - 4);
  int64_t instances = 1;
  for (const int64_t size : mapped) instances *= size;
  std::vector<Problem> problems(instances);
  for (int64_t index = 0; index < instances; ++index) {
    const Instance instance(mapped, index);
    Problem& problem = problems[index];
    problem.runs = instance.data<int32_t>(runs);
    problem.batch = instance.size(problem.runs ? runs : query, 0);
    problem.tokens = instance.size(query, 1);
    problem.heads = instance.size(query, 2);
    problem.dim = instance.size(query, 3);
    problem.value_dim = instance.size(*out, 3);
    problem.kv_heads = instance.size(keys, 2);
    problem.store = store_of(instance, *format, keys, values, scales, offsets, layer, table, value_start);
    problem.query = instance.data<float>(query);
    problem.ranges = instance.data<QueryRange>(ranges);
    problem.depths = instance.data<int32_t>(depths);
    problem.words = instance.data<uint32_t>(words);
    problem.slopes = instance.data<float>(slopes);
    problem.scale = *instance.data<float>(scale);
    problem.softcap = softcap.element_count() > 0 ? *instance.data<float>(softcap) : 0;
    problem.out = instance.data<float>(*out);
    problem.lse = instance.data<float>(*lse);
  }
  const auto schedule = [&pool](std::function<void()> task) {
    pool.Schedule([task = std::move(task)] { task(); });
  };
  const Tiles tiles{few_queries, split_keys, thread_work};
  attend(problems, **kernel, tiles, Pool{pool.num_threads(), schedule});
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "The CPU kernel could not allocate its scratch memory."};
}

}  // namespace
}  // namespace jax_kv

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_kv_attention, jax_kv::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()  // query
                                  .Arg<xla::ffi::AnyBuffer>()  // keys
                                  .Arg<xla::ffi::AnyBuffer>()  // values
                                  .Arg<xla::ffi::AnyBuffer>()  // scales
                                  .Arg<xla::ffi::AnyBuffer>()  // offsets
                                  .Arg<xla::ffi::AnyBuffer>()  // layer
                                  .Arg<xla::ffi::AnyBuffer>()  // table
                                  .Arg<xla::ffi::AnyBuffer>()  // ranges
                                  .Arg<xla::ffi::AnyBuffer>()  // runs
                                  .Arg<xla::ffi::AnyBuffer>()  // depths
                                  .Arg<xla::ffi::AnyBuffer>()  // words
                                  .Arg<xla::ffi::AnyBuffer>()  // scale
                                  .Arg<xla::ffi::AnyBuffer>()  // softcap
                                  .Arg<xla::ffi::AnyBuffer>()  // slopes
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<int64_t>("value_start")
                                  .Attr<int64_t>("few_queries")
                                  .Attr<int64_t>("split_keys")
                                  .Attr<int64_t>("thread_work")
                                  .Ret<xla::ffi::AnyBuffer>()    // out
                                  .Ret<xla::ffi::AnyBuffer>());  // lse

// The name of the nth fastest instruction set that this processor has, or null.
extern "C" const char* jax_kv_instruction_set(int nth) {
  const auto& kernels = jax_kv::runnable_kernels();
  return static_cast<size_t>(nth) < kernels.size() ? kernels[nth]->name : nullptr;
}

#pragma GCC visibility pop
