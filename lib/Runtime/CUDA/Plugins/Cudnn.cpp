//===- Cudnn.cpp - Attention and convolutions through cuDNN's frontend ----===//

#include "Cudnn.h"

#include <dlfcn.h>

#include <string_view>

/// Left alone, the frontend searches for a CUDA runtime and prefers CUDA 12's
/// to the one that our streams belong to. Only an environment variable can
/// change that, so its calls of dlopen are redirected here.
static void *chosenCudart = nullptr;
static void *openForFrontend(const char *file, int flags) {
  if (!std::string_view(file).starts_with("libcudart.so"))
    return dlopen(file, flags);
  return std::string_view(file).ends_with(".13") ? chosenCudart : nullptr;
}
#define dlopen openForFrontend
#include <cudnn_frontend.h>
#undef dlopen

// NOLINTNEXTLINE(readability-identifier-naming): the frontend declares it.
void *cudnn_frontend::cudnn_dlhandle = nullptr;

namespace frontend = cudnn_frontend;
using namespace dtensor::runtime::cudnn;
using frontend::DataType_t;
using frontend::graph::Graph;
using frontend::graph::Tensor_attributes;

struct dtensor::runtime::cudnn::Context {
  cudnnHandle_t handle = nullptr;
  int capability = 0;
  /// A handle serves one thread at a time.
  std::mutex mutex;
};

struct dtensor::runtime::cudnn::Plan {
  Context *context = nullptr;
  Graph graph;
  int64_t workspaceBytes = 0;
  /// The address of each tensor, by its id, which is its Slot plus 1.
  std::unordered_map<int64_t, void *> addresses;
};

static thread_local std::string lastError;

/// Returns what `body` does. If it throws, saves the message and returns null
/// or false.
template <typename Body>
static auto catching(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception &error) {
    lastError = error.what();
    return {};
  }
}

static void check(frontend::error_t status) {
  if (status.is_bad())
    throw std::runtime_error(status.get_message());
}

static void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(frontend::detail::get_error_string(status));
}

namespace {
class GraphBuilder {
public:
  GraphBuilder(const Problem &problem, Plan &plan)
      : problem(problem), plan(plan) {}

  void build() {
    plan.graph
        .set_io_data_type(problem.isBFloat16 ? DataType_t::BFLOAT16
                                             : DataType_t::HALF)
        .set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT)
        .set_sm_version(plan.context->capability);
    auto query = addInput(Query), key = addInput(Key), value = addInput(Value);
    if (!problem.isBackward) {
      auto options = getOptions<frontend::graph::SDPA_attributes>();
      options.set_generate_stats(true);
      auto [output, logSumExp] = plan.graph.sdpa(query, key, value, options);
      describe(output->set_output(true), Output);
      describe(logSumExp->set_output(true), LogSumExp);
      return;
    }
    auto [ofQuery, ofKey, ofValue] = plan.graph.sdpa_backward(
        query, key, value, addInput(Output), addInput(OutputGradient),
        addInput(LogSumExp),
        getOptions<frontend::graph::SDPA_backward_attributes>());
    describe(ofQuery->set_output(true), QueryGradient);
    describe(ofKey->set_output(true), KeyGradient);
    describe(ofValue->set_output(true), ValueGradient);
  }

private:
  bool has(Slot slot) const { return problem.tensors[slot].sizes[0] != 0; }

  void describe(Tensor_attributes &tensor, Slot slot) {
    const auto &[sizes, strides] = problem.tensors[slot];
    auto id = static_cast<int64_t>(slot) + 1;
    tensor.set_uid(id)
        .set_dim({sizes.begin(), sizes.end()})
        .set_stride({strides.begin(), strides.end()});
    if (slot == LogSumExp)
      tensor.set_data_type(DataType_t::FLOAT);
    else if (slot == QueryLengths || slot == KeyLengths)
      tensor.set_data_type(DataType_t::INT32);
    else if (slot == Seed || slot == SeedOffset)
      tensor.set_data_type(DataType_t::INT64);
    plan.addresses[id] = nullptr;
  }

  std::shared_ptr<Tensor_attributes> addInput(Slot slot) {
    Tensor_attributes tensor;
    describe(tensor, slot);
    return plan.graph.tensor(tensor);
  }

  template <typename Options>
  Options getOptions() {
    Options options;
    options.set_attn_scale(static_cast<float>(problem.scale));
    if (problem.diagonal != Diagonal::None) {
      options.set_diagonal_alignment(
          problem.diagonal == Diagonal::TopLeft
              ? frontend::DiagonalAlignment_t::TOP_LEFT
              : frontend::DiagonalAlignment_t::BOTTOM_RIGHT);
      options.set_diagonal_band_right_bound(0);
    }
    if (problem.window > 0)
      options.set_diagonal_band_left_bound(static_cast<int>(problem.window));
    if (has(Bias))
      options.set_bias(addInput(Bias));
    if (has(KeyLengths)) {
      options.set_padding_mask(true);
      options.set_seq_len_q(addInput(QueryLengths));
      options.set_seq_len_kv(addInput(KeyLengths));
    }
    if (has(Seed))
      options.set_dropout(static_cast<float>(problem.dropout), addInput(Seed),
                          addInput(SeedOffset));
    return options;
  }

  const Problem &problem;
  Plan &plan;
};
} // namespace

static Context *createContext(int capability, void *cudnn, void *cudart) {
  return catching([&] {
    frontend::cudnn_dlhandle = cudnn;
    chosenCudart = cudart;
    auto context = std::make_unique<Context>();
    context->capability = capability;
    check(frontend::detail::create_handle(&context->handle));
    return context.release();
  });
}

/// Makes a plan, whose graph `build` describes and builds.
template <typename Build>
static Plan *makePlan(Context *context, Build build) {
  return catching([&] {
    std::lock_guard lock(context->mutex);
    auto plan = std::make_unique<Plan>();
    plan->context = context;
    // The handle still has the last run's stream, which may have been
    // destroyed.
    check(frontend::detail::set_stream(context->handle, nullptr));
    build(*plan);
    check(plan->graph.get_workspace_size(plan->workspaceBytes));
    return plan.release();
  });
}

static Plan *planAttention(Context *context, const Problem &problem) {
  return makePlan(context, [&](Plan &plan) {
    GraphBuilder(problem, plan).build();
    check(plan.graph.build(context->handle, {frontend::HeurMode_t::A}));
  });
}

static void addConvolution(const DTensorConvolution &call, Plan &plan) {
  // cuDNN takes two spatial dimensions or three.
  bool isFlat =
      call.sizes[0] == 1 && call.window[0] == 1 && call.padding[0] == 0;
  auto spatial = [&](const int64_t (&values)[3]) {
    return std::vector<int64_t>(values + isFlat, values + 3);
  };
  auto describe = [&](Tensor_attributes &tensor, int64_t which) {
    const std::vector<int64_t> shapes[] = {
        {call.batch, call.groups * call.inputChannels},
        {call.groups * call.outputChannels, call.inputChannels},
        {call.batch, call.groups * call.outputChannels}};
    std::vector<int64_t> sizes = shapes[which];
    const std::array extents = {spatial(call.sizes), spatial(call.window),
                                spatial(call.stops)};
    sizes.insert(sizes.end(), extents[which].begin(), extents[which].end());
    std::vector<int64_t> strides(sizes.size(), 1);
    strides[0] = sizes[1];
    for (size_t dim = sizes.size(); dim-- > 2;)
      strides[dim] = std::exchange(strides[0], strides[0] * sizes[dim]);
    tensor.set_uid(which + 1).set_dim(sizes).set_stride(strides);
    plan.addresses[which + 1] = nullptr;
  };
  auto input = [&](int64_t which) {
    Tensor_attributes tensor;
    describe(tensor, which);
    return plan.graph.tensor(tensor);
  };
  auto steps = [&](auto options) {
    options.set_padding(spatial(call.padding))
        .set_stride(spatial(call.strides))
        .set_dilation(spatial(call.dilations));
    return options;
  };

  using namespace frontend::graph;
  Graph &graph = plan.graph;
  graph
      .set_io_data_type(call.elementType == DTENSOR_F32 ? DataType_t::FLOAT
                        : call.elementType == DTENSOR_BF16
                            ? DataType_t::BFLOAT16
                            : DataType_t::HALF)
      .set_compute_data_type(DataType_t::FLOAT);
  std::shared_ptr<Tensor_attributes> result;
  if (call.computes == DTENSOR_FOR_IMAGE)
    result =
        graph.conv_dgrad(input(DTENSOR_FOR_OUTPUT), input(DTENSOR_FOR_WEIGHT),
                         steps(Conv_dgrad_attributes()));
  else if (call.computes == DTENSOR_FOR_WEIGHT)
    result =
        graph.conv_wgrad(input(DTENSOR_FOR_OUTPUT), input(DTENSOR_FOR_IMAGE),
                         steps(Conv_wgrad_attributes()));
  else
    result =
        graph.conv_fprop(input(DTENSOR_FOR_IMAGE), input(DTENSOR_FOR_WEIGHT),
                         steps(Conv_fprop_attributes()));
  describe(result->set_output(true), call.computes);
}

static Plan *planConvolution(Context *context, const Convolution &problem) {
  using frontend::NumericalNote_t;
  std::vector excluded = {NumericalNote_t::NONDETERMINISTIC,
                          NumericalNote_t::DOWN_CONVERT_INPUTS,
                          NumericalNote_t::REDUCED_PRECISION_REDUCTION};
  if (problem.call.elementType == DTENSOR_F32 && !problem.allowsTf32)
    excluded.push_back(NumericalNote_t::TENSOR_CORE);
  return makePlan(context, [&](Plan &plan) {
    addConvolution(problem.call, plan);
    check(plan.graph.validate());
    check(plan.graph.build_operation_graph(context->handle));
    check(plan.graph.create_execution_plans(
        {frontend::HeurMode_t::A, frontend::HeurMode_t::FALLBACK}));
    check(plan.graph.deselect_numeric_notes(excluded).check_support());
    check(plan.graph.build_plans());
  });
}

static bool execute(Plan *plan, const Addresses &addresses, void *workspace,
                    cudaStream_t stream) {
  return catching([&] {
    std::lock_guard lock(plan->context->mutex);
    for (auto &[id, address] : plan->addresses)
      address = addresses[id - 1];
    cudnnHandle_t handle = plan->context->handle;
    check(frontend::detail::set_stream(handle, stream));
    check(plan->graph.execute(handle, plan->addresses, workspace));
    return true;
  });
}

const Api *dtensorGetCudnn() {
  static constexpr Api api = {
      [] { return lastError.c_str(); },
      createContext,
      planAttention,
      planConvolution,
      [](const Plan *plan) { return plan->workspaceBytes; },
      execute};
  return &api;
}
