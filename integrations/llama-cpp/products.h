// Computes the nodes that the scheduler gives to the plug-in: MUL_MAT and MUL_MAT_ID.
#pragma once

#include <ggml.h>
#include <tileq.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "threads.h"

namespace tileq::plugin {

bool supports(const ggml_tensor& node);

class Products {
 public:
  Threads& threads() { return threads_; }
  ggml_status compute(const ggml_cgraph& graph);

 private:
  struct Product {
    const ggml_tensor* node;
    tileq_product operands;
    tileq_choices choices;  // Without experts for MUL_MAT.
    std::atomic<bool>* failed;
  };

  bool add(const ggml_tensor& node);
  template <auto kPlain, auto kRouted>
  static void step(ggml_tensor* /*unused*/, int thread, int threads, void* product);

  Threads threads_;
  std::atomic<bool> failed_ = false;
  // These are kept from graph to graph, and only grow.
  std::vector<Product> products_;
  std::vector<uint8_t> workspace_;
  std::vector<float> dense_;  // An input that came with gaps, or in another type.
  std::vector<uint8_t> steps_;
};

}  // namespace tileq::plugin
