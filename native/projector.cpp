// A vision model's projector, through llama.cpp's mtmd. mtmd cuts an image into chunks: text tokens, and
// tiles that are encoded into embeddings and then evaluated.
#include <ggml-cpp.h>
#include <mtmd-helper.h>

#include <thread>

#include "context.h"
#include "exit.h"
#include "pixels.h"

namespace kvchat {
namespace {

struct Picture {
  static constexpr const char* kName = "Picture";
  mtmd::input_chunks_ptr chunks;
  std::atomic<bool> cancelled{false};
};

struct Projector {
  static constexpr const char* kName = "Projector";
  Projector(Napi::Env env, const Context& context)
      : model(context.model), threads(context.threads), lane(env, model->log) {}

  const std::shared_ptr<Model> model;
  const std::shared_ptr<ThreadPool> threads;
  mtmd::context_ptr mtmd;
  const Picture* encoding = nullptr;
  Lane lane;
};

// Without pixels, the chunks have only their sizes.
mtmd::input_chunks_ptr cut(const Projector& projector, int width, int height, const uint8_t* rgb) {
  const mtmd::bitmap_ptr bitmap(mtmd_bitmap_init(width, height, rgb));
  mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
  const mtmd_input_part part = {nullptr, bitmap.get()}, *parts = &part;
  require(mtmd_tokenize_from_parts(projector.mtmd.get(), chunks.get(), &parts, 1, false) == 0,
          "The model cannot take an image of this shape");
  return chunks;
}

mtmd::input_chunks_ptr cutBySize(const Projector& projector, Napi::Value size) {
  const auto object = size.As<Napi::Object>();
  return cut(projector, integer(object["width"], "width", 1), integer(object["height"], "height", 1),
             nullptr);
}

const mtmd_input_chunk* tileAt(const mtmd::input_chunks_ptr& chunks, size_t index) {
  const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks.get(), index);
  require(chunk && mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_IMAGE,
          "Expected an image's tile");
  return chunk;
}

size_t floatsOf(const Projector& projector, const mtmd_input_chunk* tile) {
  return mtmd_input_chunk_get_n_tokens(tile) * llama_model_n_embd_inp(projector.model->llama.get());
}

// After each layer's attention, lets waiting streams take a step. False ends the encoding.
bool betweenLayers(ggml_tensor* node, bool isAsking, void* data) {
  if (isAsking) return node->op == GGML_OP_FLASH_ATTN_EXT || node->op == GGML_OP_SOFT_MAX;
  const auto& projector = *static_cast<Projector*>(data);
  if (!projector.encoding) return true;
  projector.threads->inUse.unlock();
  while (projector.threads->waiting > 0) std::this_thread::yield();
  projector.threads->inUse.lock();
  return !projector.encoding->cancelled && !projector.lane.closing();
}

// Given a limit, mtmd would cut this kind of model's images otherwise than it was trained on.
bool hasFixedTiles(const std::string& path) {
  const gguf_context_ptr file(gguf_init_from_file(path.c_str(), {true, nullptr}));
  const int64_t key = file ? gguf_find_key(file.get(), "clip.projector_type") : -1;
  return key >= 0 && std::string(gguf_get_val_str(file.get(), key)) == "idefics3";
}

// (context, path, onGpu, maxCells)
Napi::Value create(const Call& call) {
  const auto context = unwrap<Context>(call[0]);
  const auto projector = std::make_shared<Projector>(call.Env(), *context);
  mtmd_context_params params = mtmd_context_params_default();
  params.use_gpu = flag(call[2]);
  params.image_max_tokens = integer(call[3], "maxCells", 1);
  params.n_threads = llama_n_threads(context->llama);
  params.print_timings = false;
  params.cb_eval = betweenLayers;
  params.cb_eval_user_data = projector.get();
  const auto work = [projector, params, path = text(call[1])]() mutable {
    if (hasFixedTiles(path)) params.image_max_tokens = -1;
    projector->mtmd.reset(mtmd_init_from_file(path.c_str(), projector->model->llama.get(), params));
    if (!projector->mtmd || !mtmd_support_vision(projector->mtmd.get()))
      throw Failure("INVALID_MODEL", path + " is not an image projector for this model. " + Log::errors());
    freeAtExit(projector, [loaded = projector.get()] { loaded->mtmd.reset(); });
    return 0;
  };
  return projector->lane.run(call.Env(), {work, [projector](Napi::Env env) { return wrap(env, projector); }});
}

// (projector, size)
Napi::Value layOut(const Call& call) {
  const auto projector = unwrap<Projector>(call[0]);
  const auto chunks = cutBySize(*projector, call[1]);
  auto result = Napi::Array::New(call.Env());
  for (uint32_t index = 0; index < mtmd_input_chunks_size(chunks.get()); ++index) {
    const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks.get(), index);
    size_t count = 0;
    const llama_token* tokens = mtmd_input_chunk_get_tokens_text(chunk, &count);
    auto own = Napi::Int32Array::New(call.Env(), count);
    std::copy_n(tokens, count, own.Data());
    auto entry = Napi::Object::New(call.Env());
    entry["tokens"] = own;
    entry["cells"] = mtmd_input_chunk_get_n_tokens(chunk);
    entry["positions"] = mtmd_input_chunk_get_n_pos(chunk);
    entry["floats"] = floatsOf(*projector, chunk);
    result[index] = entry;
  }
  return result;
}

// (projector, file, {width, height, orientation})
Napi::Value open(const Call& call) {
  const auto projector = unwrap<Projector>(call[0]);
  const auto shape = call[2].As<Napi::Object>();
  const Upright upright = {integer(shape["width"], "width", 1), integer(shape["height"], "height", 1),
                           integer(shape["orientation"], "orientation", 1, 8)};
  const auto picture = std::make_shared<Picture>();
  const auto work = [projector, picture, upright, file = span<uint8_t>(call[1])] {
    picture->chunks = cut(*projector, upright.width, upright.height, decodePixels(file, upright).data());
    return 0;
  };
  return projector->lane.run(call.Env(),
                             {work, [picture](Napi::Env env) { return wrap(env, picture); }, pin(call[1])});
}

// (projector, picture, chunk, out)
Napi::Value encode(const Call& call) {
  const auto projector = unwrap<Projector>(call[0]);
  const auto picture = unwrap<Picture>(call[1]);
  const mtmd_input_chunk* tile = tileAt(picture->chunks, integer(call[2], "chunk", 0));
  const auto out = span<float>(call[3]);
  require(out.size == floatsOf(*projector, tile), "Expected one embedding for each of the tile's cells");
  const auto work = [projector, picture, tile, out] {
    std::lock_guard turn(projector->threads->inUse);
    AssertionTrap lifted(false);
    projector->encoding = picture.get();
    const bool failed = !picture->cancelled && mtmd_encode_chunk(projector->mtmd.get(), tile) != 0;
    projector->encoding = nullptr;
    if (picture->cancelled || projector->lane.closing()) throw Failure("ABORTED", "The image was given up");
    if (failed) throw Failure("NATIVE_FAILURE", "llama.cpp could not encode the image: " + Log::errors());
    std::copy_n(mtmd_get_output_embd(projector->mtmd.get()), out.size, out.data);
    return 0;
  };
  return projector->lane.run(call.Env(), {work, nullptr, pin(call[3])});
}

Napi::Value close(const Call& call) {
  unwrap<Picture>(call[0])->cancelled = true;
  return release<Picture>(call);
}

// (context, projector, {size, chunk, sequence, position}, embeddings): resolves with llama.cpp's status.
Napi::Value evaluate(const Call& call) {
  const auto context = occupy(unwrapIdle<Context>(call[0]));
  const auto projector = unwrap<Projector>(call[1]);
  require(projector->model == context->model, "The Projector belongs to another model");
  const auto place = call[2].As<Napi::Object>();
  auto chunks = cutBySize(*projector, place["size"]);
  const mtmd_input_chunk* tile = tileAt(chunks, integer(place["chunk"], "chunk", 0));
  const auto embeddings = span<float>(call[3]);
  require(embeddings.size == floatsOf(*projector, tile),
          "Expected one embedding for each of the tile's cells");
  const size_t batchSize = llama_n_batch(context->llama);
  // Cells in different batches could not attend to each other.
  require(!mtmd_decode_use_non_causal(projector->mtmd.get(), tile) ||
              mtmd_input_chunk_get_n_tokens(tile) <= batchSize,
          "The image does not fit in one batch");
  context->interrupted = false;
  context->outputs.clear();
  const auto work = [=, owned = std::shared_ptr<mtmd_input_chunks>(std::move(chunks)),
                     sequence = context->sequence(place["sequence"]),
                     position = integer(place["position"], "position", 0)] {
    return context->compute([&] {
      llama_pos next = 0;
      return mtmd_helper_decode_image_chunk(projector->mtmd.get(), context->llama, tile, embeddings.data,
                                            position, sequence, batchSize, &next, nullptr, nullptr);
    });
  };
  return context->lane.run(call.Env(), {work, nullptr, pin(call[3])});
}

// The lane runs jobs in order, so this waits for the one in flight.
Napi::Value dispose(const Call& call) {
  const auto projector = std::move(unwrap<Projector>(call[0]));
  return projector->lane.run(call.Env(), {[projector] { return 0; }});
}

}  // namespace

void defineProjector(Napi::Object exports) {
  define(exports, "projectorCreate", create);
  define(exports, "projectorLayOut", layOut);
  define(exports, "projectorEvaluate", evaluate);
  define(exports, "projectorDispose", dispose);
  define(exports, "pictureOpen", open);
  define(exports, "pictureEncode", encode);
  define(exports, "pictureClose", close);
}

}  // namespace kvchat
