#include <llama-memory.h>

#include "context.h"

// From large-pool.patch.
extern thread_local bool llama_state_found_no_room;

namespace kvchat {
namespace {

// Far above any context, and low enough that no sum of positions overflows.
constexpr llama_pos kMaxPosition = 1 << 29;

// Every function here starts with (context, sequence).
struct Target {
  explicit Target(const Call& call) : context(unwrapIdle<Context>(call[0])), id(context->sequence(call[1])) {
    require(context->memory() != nullptr, "The model keeps no sequences");
  }
  llama_pos first() const { return llama_memory_seq_pos_min(context->memory(), id); }
  llama_pos last() const { return llama_memory_seq_pos_max(context->memory(), id); }

  std::shared_ptr<Context> context;
  llama_seq_id id;
};

llama_pos position(Napi::Value value, const char* name) { return integer(value, name, 0, kMaxPosition); }
llama_pos end(Napi::Value value) { return value.IsUndefined() ? -1 : position(value, "to"); }

llama_state_seq_flags stateFlags(Napi::Value layers) {
  if (text(layers) == "partial") return LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
  return text(layers) == "unwindowed" ? LLAMA_STATE_SEQ_FLAGS_NO_SWA : LLAMA_STATE_SEQ_FLAGS_NONE;
}

Napi::Value first(const Call& call) { return Napi::Number::New(call.Env(), Target(call).first()); }
Napi::Value last(const Call& call) { return Napi::Number::New(call.Env(), Target(call).last()); }

// (…, from, to)
Napi::Value remove(const Call& call) {
  const Target target(call);
  const bool removed =
      llama_memory_seq_rm(target.context->memory(), target.id, position(call[2], "from"), end(call[3]));
  return Napi::Boolean::New(call.Env(), removed);
}

// (…, destination, from, to)
Napi::Value copy(const Call& call) {
  const Target source(call);
  Context& context = *source.context;
  const llama_seq_id destination = context.sequence(call[2]);
  llama_memory_seq_cp(context.memory(), source.id, destination, position(call[3], "from"), end(call[4]));
  if (context.shifting[source.id]) context.shifting.set(destination);
  return {};
}

// (…, delta, from, to)
Napi::Value shift(const Call& call) {
  const Target target(call);
  if (!target.context->canShift) {
    throw Failure("UNSUPPORTED", "This model or KV type cannot shift positions; evaluate the tokens again");
  }
  const llama_pos from = position(call[3], "from");
  const llama_pos delta =
      integer(call[2], "delta", -std::max(from, target.first()), kMaxPosition - target.last());
  llama_memory_seq_add(target.context->memory(), target.id, from, end(call[4]), delta);
  if (delta != 0) target.context->shifting.set(target.id);
  return {};
}

// (…, layers)
Napi::Value stateSize(const Call& call) {
  const Target target(call);
  if (target.context->shifting[target.id]) {
    throw Failure("BUSY", "The sequence has a shift pending; decode once before saving it");
  }
  return Napi::Number::New(
      call.Env(), llama_state_seq_get_size_ext(target.context->llama, target.id, stateFlags(call[2])));
}

// (…, layers, out)
Napi::Value save(const Call& call) {
  const Target target(call);
  const auto work = [context = occupy(target.context), id = target.id, flags = stateFlags(call[2]),
                     out = span<uint8_t>(call[3])] {
    if (llama_state_seq_get_data_ext(context->llama, out.data, out.size, id, flags) != out.size) {
      throw Failure("NATIVE_FAILURE", "Cannot save the sequence: " + Log::errors());
    }
    return 0;
  };
  return target.context->lane.run(call.Env(), {work, nullptr, pin(call[3])});
}

// (…, layers, state): llama.cpp may leave a sequence half restored, so a failure empties it.
Napi::Value restore(const Call& call) {
  const Target target(call);
  const auto work = [target, hold = occupy(target.context), flags = stateFlags(call[2]),
                     state = span<uint8_t>(call[3])] {
    const auto clear = [&] { llama_memory_seq_rm(target.context->memory(), target.id, -1, -1); };
    if (flags == LLAMA_STATE_SEQ_FLAGS_NONE) clear();
    llama_state_found_no_room = false;
    const size_t read =
        llama_state_seq_set_data_ext(target.context->llama, state.data, state.size, target.id, flags);
    if (read > 0 && read == state.size && target.last() <= kMaxPosition) return 0;
    clear();
    if (llama_state_found_no_room) throw Failure("CACHE_FULL", "The context has no room for the saved state");
    throw Failure("INVALID_STATE",
                  "The saved state is damaged or from another kind of context. " + Log::errors());
  };
  return target.context->lane.run(call.Env(), {work, nullptr, pin(call[3])});
}

}  // namespace

void defineSequence(Napi::Object exports) {
  define(exports, "sequenceFirst", first);
  define(exports, "sequenceLast", last);
  define(exports, "sequenceRemove", remove);
  define(exports, "sequenceCopy", copy);
  define(exports, "sequenceShift", shift);
  define(exports, "sequenceStateSize", stateSize);
  define(exports, "sequenceSave", save);
  define(exports, "sequenceRestore", restore);
}

}  // namespace kvchat
