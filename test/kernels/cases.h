// Our additions to llama.cpp's test-backend-ops, which scripts/check-kernels.ts includes in that program.
// Their parameters start with "kvchat", so that a filter can pick them.

static ggml_tensor* last_node(ggml_context* ctx, std::initializer_list<ggml_op> ops) {
  ggml_tensor* found = nullptr;
  for (ggml_tensor* t = ggml_get_first_tensor(ctx); t; t = ggml_get_next_tensor(ctx, t)) {
    if (std::count(ops.begin(), ops.end(), t->op)) found = t;
  }
  return found;
}

static ggml_tensor* storage_of(ggml_tensor* t) { return t->view_src ? t->view_src : t; }

// With PACKED set, a case's weights go where a model's would: into the first extra buffer type.
static ggml_backend_buffer_ptr pack_weights(ggml_context* ctx, ggml_backend_t backend) {
  ggml_tensor* node = last_node(ctx, {GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID, GGML_OP_GET_ROWS});
  if (!getenv("PACKED") || !node || storage_of(node->src[0])->op != GGML_OP_NONE) return nullptr;
  ggml_backend_dev_t device = ggml_backend_get_device(backend);
  const auto extra_types = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
  ggml_tensor* weights = storage_of(node->src[0]);
  if (weights->buffer) return nullptr;
  ggml_backend_buffer_ptr buffer(
      ggml_backend_buft_alloc_buffer(extra_types(device)[0], ggml_nbytes(weights)));
  GGML_ASSERT(strcmp(ggml_backend_buffer_name(buffer.get()), "CPU_KVCHAT") == 0);
  weights->buffer = node->src[0]->buffer = buffer.get();
  weights->data = ggml_backend_buffer_get_base(buffer.get());
  const bool supported = ggml_backend_supports_op(backend, node);
  weights->buffer = node->src[0]->buffer = nullptr;
  weights->data = nullptr;
  if (!supported) return nullptr;
  ggml_backend_tensor_alloc(buffer.get(), weights, ggml_backend_buffer_get_base(buffer.get()));
  return buffer;
}

template <typename Value>
static void fill_tensor(ggml_tensor* t, Value value) {
  std::vector<float> values(ggml_nelements(t));
  for (size_t i = 0; i < values.size(); i++) values[i] = value(i);
  std::vector<char> bytes(ggml_nbytes(t));
  ggml_quantize_chunk(t->type, values.data(), bytes.data(), 0, ggml_nrows(t), t->ne[0], nullptr);
  ggml_backend_tensor_set(t, bytes.data(), 0, bytes.size());
}

template <typename Base>
struct ours : Base {
  using Base::Base;
  std::string vars() override { return "kvchat," + Base::vars(); }
};

// Uniform values give every group the same scale, which would hide a mix-up of groups. Here each run of 16
// has its own size, and some sit at one extreme, where a 16-bit sum would overflow first.
template <typename Base>
struct uneven_product : ours<Base> {
  using ours<Base>::ours;

  // Both paths round the inputs alike, so little is left to differ.
  double max_nmse_err(ggml_backend_t) override { return 2e-6; }

  void initialize_tensors(ggml_context* ctx) override {
    Base::initialize_tensors(ctx);
    std::mt19937 random(1);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (int source : {0, 1}) {
      float size = 0, centre = 0;
      fill_tensor(storage_of(last_node(ctx, {GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID})->src[source]),
                  [&](size_t i) {
                    if (i % 16 == 0) size = uniform(random), centre = uniform(random) / 2;
                    if (i / 32 % 29 == 0) return 1.5f;
                    return i / 256 % 13 == 12 ? 0 : centre + size * uniform(random);
                  });
    }
  }
};

// As in a trained model: a few dimensions of the keys are huge, a few cells get most of the attention, and
// the values differ in size. Streams share their first `shared` cells, and see their own tokens causally.
struct trained_attention : ours<test_flash_attn_ext_kv_rows> {
  const int64_t shared;

  trained_attention(int64_t size, int64_t heads, int64_t group, int64_t tokens, int64_t streams,
                    int64_t shared)
      : ours(size, heads, group, 1536, 512, tokens, streams), shared(shared) {}

  std::string vars() override { return ours::vars() + "," + VAR_TO_STR(shared); }
  double max_nmse_err(ggml_backend_t) override { return 5e-5; }

  void initialize_tensors(ggml_context* ctx) override {
    test_flash_attn_ext_kv_rows::initialize_tensors(ctx);
    const ggml_tensor* node = last_node(ctx, {GGML_OP_FLASH_ATTN_EXT});
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    const auto length = [&](int64_t stream) { return shared + nb + 7 * stream + 3; };
    fill_tensor(node->src[0], [&](size_t) { return 2 * normal(random); });
    fill_tensor(storage_of(node->src[1]), [&](size_t i) { return normal(random) + (i % hs == 5 ? 40 : 0); });
    fill_tensor(storage_of(node->src[2]), [&](size_t i) { return normal(random) * (i / hs % 23 ? 1 : 20); });
    fill_tensor(node->src[3], [&](size_t i) {
      const int64_t column = i % kv, token = i / kv % nb, stream = i / kv / nb;
      return column <= length(stream) - nb + token ? 0 : -INFINITY;
    });
    for (int64_t i = 0; i < kv * n_slices; i++) {
      const int64_t column = i % kv, stream = i / kv;
      rows[i] = column >= length(stream) ? -1
                : column < shared        ? column
                                         : column + stream * (length(n_slices) - shared);
    }
    ggml_backend_tensor_set(node->src[5], rows.data(), 0, ggml_nbytes(node->src[5]));
  }
};

// llama.cpp's gates forget the state at once, which would hide a wrong one.
struct slow_decay : ours<test_gated_delta_net> {
  using ours::ours;

  void initialize_tensors(ggml_context* ctx) override {
    test_gated_delta_net::initialize_tensors(ctx);
    init_tensor_uniform(ggml_get_tensor(ctx, "g"), -0.3f, 0);
  }
};

// llama.cpp's inputs lie mostly where GELU is a straight line.
struct gentle_gelu : ours<test_glu_split> {
  using ours::ours;

  // The reference looks GELU up in a table of halves.
  double max_nmse_err(ggml_backend_t) override { return 1e-6; }

  void initialize_tensors(ggml_context* ctx) override {
    test_glu_split::initialize_tensors(ctx);
    for (int source : {0, 1}) init_tensor_uniform(last_node(ctx, {GGML_OP_GLU})->src[source], -4, 4);
  }
};

static void add_our_cases(std::vector<std::unique_ptr<test_case>>& cases) {
  const ggml_type f32 = GGML_TYPE_F32;
  for (ggml_type type : {GGML_TYPE_Q4_0, GGML_TYPE_Q5_0, GGML_TYPE_Q8_0, GGML_TYPE_IQ4_NL, GGML_TYPE_MXFP4,
                         GGML_TYPE_Q3_K, GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_IQ4_XS}) {
    // Small blocks can end in a ragged slab.
    const int64_t width = ggml_blck_size(type) == 32 ? 608 : 768;
    const std::array<int64_t, 2> one = {1, 1};
    for (int64_t rows : {17, 64, 109}) {
      for (int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 13, 97}) {
        cases.emplace_back(new uneven_product<test_mul_mat>(type, f32, rows, tokens, width, one, one));
      }
      cases.emplace_back(
          new uneven_product<test_mul_mat>(type, f32, rows, 9, ggml_blck_size(type), {2, 3}, {2, 2}));
      for (int64_t tokens : {1, 5, 140}) {
        for (bool one_input : {false, true}) {
          cases.emplace_back(
              new uneven_product<test_mul_mat_id>(type, f32, 4, 3, one_input, rows, tokens, width));
        }
      }
    }
    cases.emplace_back(
        new uneven_product<test_mul_mat_id>(type, f32, 8, 4, false, 64, 9, width, 0, true, true));
    cases.emplace_back(new uneven_product<test_mul_mat>(type, f32, 64, 3, width, {2, 1}, one, {0, 1, 2, 3}, 0,
                                                        1, false, 96));
    cases.emplace_back(new ours<test_get_rows>(type, width, 96, 50));
  }
  for (int64_t size : {64, 80, 128, 256}) {
    for (int64_t group : {1, 3, 4}) {
      for (int64_t tokens : {1, 2, 9, 37}) {
        cases.emplace_back(new trained_attention(size, 3, group, tokens, 1, 400));
        cases.emplace_back(new trained_attention(size, 2, group, tokens, 4, tokens == 2 ? 20 : 333));
      }
    }
  }
  for (int64_t tokens : {1, 7}) {
    for (int64_t size : {32, 128}) {
      for (bool permuted : {false, true})
        cases.emplace_back(new slow_decay(f32, 3, size, tokens, 2, 2, permuted));
    }
    cases.emplace_back(new ours<test_ssm_conv>(f32, {3 + tokens, 304, 2, 1}, {4, 304, 1, 1}));
    cases.emplace_back(new ours<test_bin_bcast>(ggml_mul, f32, {1, 8, tokens, 1}, {96, 1, 1, 1}));
    cases.emplace_back(new gentle_gelu(GGML_GLU_OP_GEGLU, f32, {96, tokens, 1, 1}));
  }
}
