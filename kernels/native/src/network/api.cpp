#include <algorithm>
#include <chrono>

#include "bcsdk/network.h"
#include "src/network/executor.hpp"
#include "src/status.hpp"

using namespace bcsdk;
using namespace bcsdk::network;

struct bcsdk_network {
  Plan plan;
};

struct bcsdk_network_context {
  const Plan& plan;
  Executor executor;
};

namespace {

constexpr int kMaxThreadCount = 1024;

bcsdk_network_tensor describe_port(const Port& port) {
  bcsdk_network_tensor tensor{
      static_cast<bcsdk_element_type>(port.element_type), port.rank, {}, get_value_count(port)};
  std::copy_n(port.shape, port.rank, tensor.shape);
  return tensor;
}

const char* get_kind_name(const Layer& layer) {
  switch (layer.kind) {
    case Kind::convolution:
      if (get_pixel_count(layer.output) == 1) return "dense";
      return layer.vertical.size * layer.horizontal.size == 1 ? "pointwise" : "direct";
    case Kind::winograd:
      return "winograd";
    case Kind::depthwise:
      return get_producer(layer) ? "expand + depthwise" : "depthwise";
    case Kind::pool:
      return "pool";
    case Kind::map:
      return "elementwise";
    default:
      return "reduction";
  }
}

}  // namespace

bcsdk_status bcsdk_network_load(const void* plan, size_t size, bcsdk_network** network) {
  return translate_exceptions([&] {
    require(network != nullptr, "network must not be null");
    *network = new bcsdk_network{read_plan(plan, size)};
  });
}

void bcsdk_network_free(bcsdk_network* network) { delete network; }

bcsdk_network_tensor bcsdk_network_get_input(const bcsdk_network* network) {
  return describe_port(network->plan.input);
}

size_t bcsdk_network_get_output_count(const bcsdk_network* network) {
  return network->plan.outputs.size();
}

bcsdk_network_tensor bcsdk_network_get_output(const bcsdk_network* network, size_t index) {
  const std::vector<Port>& outputs = network->plan.outputs;
  return index < outputs.size() ? describe_port(outputs[index]) : bcsdk_network_tensor{};
}

size_t bcsdk_network_get_layer_count(const bcsdk_network* network) {
  return network->plan.layers.size();
}

bcsdk_status bcsdk_network_create_context(const bcsdk_network* network, int thread_count,
                                          bcsdk_network_context** context) {
  return translate_exceptions([&] {
    require(network && context, "network and context must not be null");
    require(thread_count >= 1 && thread_count <= kMaxThreadCount,
            "thread_count must be from 1 to %d; got %d", kMaxThreadCount, thread_count);
    *context = new bcsdk_network_context{network->plan, {network->plan, size_t(thread_count)}};
  });
}

void bcsdk_network_free_context(bcsdk_network_context* context) { delete context; }

bcsdk_status bcsdk_network_run(bcsdk_network_context* context, const void* input, size_t case_count,
                               float* const* outputs) {
  return translate_exceptions([&] {
    require(context && (input || !case_count) && outputs,
            "context, input and outputs must not be null");
    context->executor.run(input, case_count, outputs);
  });
}

bcsdk_status bcsdk_network_profile(bcsdk_network_context* context, const void* input,
                                   bcsdk_layer_profile* profiles) {
  return translate_exceptions([&] {
    require(context && input && profiles, "context, input and profiles must not be null");
    const std::vector<Layer>& layers = context->plan.layers;
    std::vector<double> seconds(layers.size());
    context->executor.measure_layers(input, seconds.data());
    for (size_t index = 0; index < layers.size(); ++index) {
      const Layer& layer = layers[index];
      // A producer runs inside its depthwise layer, so both are reported under that kind.
      const char* kind = get_kind_name(is_present(layer.output) ? layer : layers[index + 1]);
      profiles[index] = {kind, int(layer.is_int16), count_multiplications(layer), seconds[index]};
    }
  });
}

int bcsdk_network_has_fast_int16(void) {
  return get_active_isa() == Isa::avx2 || get_active_isa() == Isa::avx512;
}

double bcsdk_network_measure_peak(int is_int16) {
  constexpr size_t kRepeatCount = 50, kIterationCount = 50'000;
  double peak = 0;
  for (size_t repeat = 0; repeat < kRepeatCount; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    const double count =
        dispatch_isa([&](auto isa) { return run_peak_loop<isa>(is_int16, kIterationCount); });
    const std::chrono::duration<double> duration = std::chrono::steady_clock::now() - start;
    peak = std::max(peak, count / duration.count());
  }
  return peak;
}
