// Runs plans and corrupted copies of them. Only Python compiles plans, so
// tests/sdk/engines/native/test_native_builds.py supplies them.
//
//   network                         checks the C API's errors
//   network run STEM...             runs STEM.plan on STEM.input, and writes STEM.ISA
//   network corrupt COUNT STEM...   runs COUNT corrupted copies of each STEM.plan
#include "bcsdk/network.h"

#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

#include "check.hpp"

namespace {

using Words = std::vector<uint32_t>;

constexpr size_t kElementBytes[] = {1, 4, 8};                      // by bcsdk_element_type
constexpr size_t kMaxCaseCountIndex = 2, kConstantWordsIndex = 4;  // in a plan's header
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

// The vector has no spare capacity, so the sanitizer sees a read past its end.
template <class T>
std::vector<T> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  CHECK(file);
  std::vector<T> values(file.tellg() / sizeof(T));
  CHECK(file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T)));
  return values;
}

size_t get_case_bytes(const bcsdk_network* network) {
  const bcsdk_network_tensor input = bcsdk_network_get_input(network);
  return input.value_count * kElementBytes[input.element_type];
}

// Returns the bits of all outputs, one after the other.
Words run_network(const bcsdk_network* network, const std::vector<char>& input, int thread_count) {
  const size_t case_count = input.size() / get_case_bytes(network);
  std::vector<std::vector<float>> outputs(bcsdk_network_get_output_count(network));
  std::vector<float*> pointers;
  for (size_t index = 0; index < outputs.size(); ++index) {
    outputs[index].resize(case_count * bcsdk_network_get_output(network, index).value_count);
    pointers.push_back(outputs[index].data());
  }
  pointers.push_back(nullptr);  // the array must exist even if a corrupted plan has no output
  bcsdk_network_context* context = nullptr;
  CHECK(bcsdk_network_create_context(network, thread_count, &context) == BCSDK_OK);
  CHECK(bcsdk_network_run(context, input.data(), case_count, pointers.data()) == BCSDK_OK);
  bcsdk_network_free_context(context);
  Words bits;
  for (const std::vector<float>& output : outputs) {
    bits.resize(bits.size() + output.size());
    std::memcpy(&bits[bits.size() - output.size()], output.data(), output.size() * sizeof(float));
  }
  return bits;
}

// Only a full batch reaches the end of the arena, where the sanitizer would see an overrun.
void run_filler_batch(const bcsdk_network* network, const Words& plan) {
  const size_t case_count = kIsSanitized ? plan[kMaxCaseCountIndex] : 1;
  run_network(network, std::vector<char>(case_count * get_case_bytes(network), 0x3f), 2);
}

void run_plan(const std::string& stem) {
  const Words plan = read_file<uint32_t>(stem + ".plan");
  const std::vector<char> input = read_file<char>(stem + ".input");
  bcsdk_network* network = nullptr;
  CHECK(bcsdk_network_load(plan.data(), plan.size() * sizeof plan[0], &network) == BCSDK_OK);
  for_each_isa([&] {
    const Words bits = run_network(network, input, 1);
    CHECK(run_network(network, input, 3) == bits);
    if (kIsSanitized) run_filler_batch(network, plan);
    std::ofstream file(stem + "." + bcsdk_isa(), std::ios::binary);
    CHECK(file.write(reinterpret_cast<const char*>(bits.data()), bits.size() * sizeof bits[0]));
  });
  bcsdk_network_free(network);
}

// Most replacements are near a valid value, because validation rejects the others at once.
uint32_t corrupt_word(uint32_t word, std::mt19937& random) {
  const uint32_t small = random() % 8, bit = 1u << random() % 32;
  const uint32_t choices[] = {word + 1, word - 1, word * 2,   word / 2, word + 16 * small,
                              small,    255,      word ^ bit, ~small};
  return choices[random() % std::size(choices)];
}

// Returns the number of copies that passed validation and ran.
size_t run_corrupted_plans(const std::string& stem, size_t copy_count, std::mt19937& random) {
  const Words original = read_file<uint32_t>(stem + ".plan");
  std::vector<size_t> indices;  // most zeros are absent operands, which nothing reads
  for (size_t index = 0; index < original.size() - original[kConstantWordsIndex]; ++index) {
    if (original[index] || random() % 4 == 0) indices.push_back(index);
  }
  size_t run_count = 0;
  for_each_isa([&] {
    for (size_t copy = 0; copy < copy_count; ++copy) {
      Words plan = original;
      for (size_t count = 1 + random() % 4; count; --count) {
        uint32_t& word = plan[indices[random() % indices.size()]];
        word = corrupt_word(word, random);
      }
      bcsdk_network* network = nullptr;
      const bcsdk_status status =
          bcsdk_network_load(plan.data(), plan.size() * sizeof plan[0], &network);
      CHECK(status == BCSDK_OK || status == BCSDK_INVALID_ARGUMENT);
      if (status != BCSDK_OK) continue;
      run_filler_batch(network, plan);
      bcsdk_network_free(network);
      ++run_count;
    }
  });
  return run_count;
}

void test_invalid_arguments() {
  const Words zeros(64);
  bcsdk_network* network = nullptr;
  bcsdk_network_context* context = nullptr;
  CHECK(bcsdk_network_load(nullptr, 256, &network) == BCSDK_INVALID_ARGUMENT);
  CHECK(bcsdk_network_load(zeros.data(), 256, nullptr) == BCSDK_INVALID_ARGUMENT);
  for (size_t size = 0; size <= 256; ++size) {
    CHECK(bcsdk_network_load(zeros.data(), size, &network) == BCSDK_INVALID_ARGUMENT);
  }
  CHECK(bcsdk_network_create_context(nullptr, 1, &context) == BCSDK_INVALID_ARGUMENT);
  CHECK(bcsdk_network_run(nullptr, zeros.data(), 1, nullptr) == BCSDK_INVALID_ARGUMENT);
  CHECK(!network && !context);
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.empty()) {
    test_invalid_arguments();
  } else if (arguments[0] == "run") {
    for (size_t index = 1; index < arguments.size(); ++index) run_plan(arguments[index]);
  } else {
    CHECK(arguments[0] == "corrupt" && arguments.size() > 2);
    std::mt19937 random(0);
    size_t run_count = 0;
    for (size_t index = 2; index < arguments.size(); ++index) {
      run_count += run_corrupted_plans(arguments[index], std::stoul(arguments[1]), random);
    }
    std::printf("%zu\n", run_count);
  }
}
