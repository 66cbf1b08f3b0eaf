#include "backends/cuda/backend.h"

#include "backends/cuda/gram.h"
#include "backends/cuda/program.h"
#include "backends/cuda/thresholds.h"
#include "base/error.h"

namespace tileq::cuda {

Preparation::Preparation(std::shared_ptr<Device> device, Options options)
    : device_(std::move(device)),
      options_(std::move(options)),
      checks_(SelfChecks::of(*device_)),
      choices_{options_.precision, options_.method} {}

void Preparation::add(const Format* format, Use use) {
  checks_->run(device_, format, use, choices_, options_.warn);
  // The emulator's times say nothing.
  if (format == nullptr || !options_.measures || device_->info().ordinal < 0 ||
      is_switched_off("TILEQ_CUDA_MEASURE") || !measured_.insert(format).second) {
    return;
  }
  const std::optional<Thresholds> measured = remembered_thresholds(
      *device_, *format, choices_.paths, options_.placement.host.threads, thresholds_folder());
  Thresholds& own = choices_.thresholds_for(Layout::of(*format));
  own = measured.value_or(own);
  options_.log(concat("thresholds for ", format->name, ": ", thresholds_text(own, choices_.paths),
                      measured ? "" : "; not measured, for want of memory"));
}

namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::shared_ptr<Device> device, Options options)
      : prepared_(std::move(device), std::move(options)) {}

  std::string description() const override {
    const DeviceInfo& info = prepared_.device()->info();
    return concat(info.name, ", ", info.multiprocessors, " multiprocessors, ",
                  prepared_.choices().precision == Precision::kExact ? "exact" : "fast",
                  " precision");
  }

  std::unique_ptr<Executor> load(const Graph& graph, const Limits& limits) const override {
    // Said here, since sums are made on other threads than the caller's.
    if (!has_told_of_gram_ && *gram_fell_back_) {
      has_told_of_gram_ = true;
      prepared_.options().log("note: the CPU sums the covariances that do not fit on the GPU");
    }
    const Placement& placement = prepared_.options().placement;
    prepared_.add(nullptr, Use::kPlain);
    for (const Node& node : graph.nodes()) {
      const auto* matmul = std::get_if<op::Matmul>(&node.op);
      if (matmul == nullptr && !std::holds_alternative<op::Experts>(node.op)) continue;
      const Tensor* matrix = weights_of(node.op);
      if (placement.of(matrix) == Place::kHost) continue;
      prepared_.add(matrix->format, matmul == nullptr   ? Use::kExperts
                                    : matmul->sensitive ? Use::kSensitive
                                                        : Use::kPlain);
    }
    return cuda::load(prepared_.device(), graph, limits, prepared_.choices(), placement);
  }

  std::unique_ptr<Gram> gram(int64_t width) const override {
    return make_gram(prepared_.device(), width, gram_fell_back_);
  }

 private:
  mutable Preparation prepared_;
  std::shared_ptr<std::atomic<bool>> gram_fell_back_ = std::make_shared<std::atomic<bool>>();
  mutable bool has_told_of_gram_ = false;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::shared_ptr<Device> device, Options options) {
  return std::make_unique<CudaBackend>(std::move(device), std::move(options));
}

}  // namespace tileq::cuda
