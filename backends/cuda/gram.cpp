#include "backends/cuda/gram.h"

#include "backends/cpu/gram.h"
#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

// Rows go up so many at a time.
constexpr int64_t kRowsAtOnce = 512;

class DeviceGram final : public Gram {
 public:
  DeviceGram(std::shared_ptr<Device> device, int64_t width,
             std::shared_ptr<std::atomic<bool>> fell_back)
      : device_(std::move(device)), width_(width), fell_back_(std::move(fell_back)) {}

  void add(std::span<const float> rows, int threads) override {
    auto turn = device_->take_turn();
    if (!sums_ && !on_cpu_) start();
    if (on_cpu_) {
      turn.unlock();
      return on_cpu_->add(rows, threads);
    }
    const int64_t count = std::ssize(rows) / width_;
    const Allocation x = device_->allocate(4 * width_ * std::min(count, kRowsAtOnce));
    const int64_t side = ceil_div(width_, kGramSide);
    for (int64_t first = 0; first < count; first += kRowsAtOnce) {
      const int64_t own = std::min(kRowsAtOnce, count - first);
      device_->upload(x.get(), &rows[first * width_], 4 * own * width_);
      device_->launch(device_->kernels().gram,
                      {{side, side}, kGramThreads, 2 * kGramDepth * kGramSide * 4},
                      {reinterpret_cast<float*>(x.get()), reinterpret_cast<float*>(sums_.get()),
                       static_cast<int>(own), static_cast<int>(width_)});
    }
    device_->finish();
  }

  void finish() override {
    if (on_cpu_ || results_.size() > 0) return;
    results_ = Buffer(bytes());
    const auto turn = device_->take_turn();
    if (sums_) device_->download(results_.data(), sums_.get(), bytes());
    device_->finish();
    sums_.reset();
  }

  float at(int64_t i, int64_t j) const override {
    return on_cpu_ ? on_cpu_->at(i, j)
                   : results_.data<float>()[std::max(i, j) * width_ + std::min(i, j)];
  }

 private:
  int64_t bytes() const { return checked_product(4 * width_, width_); }

  void start() {
    // Others may still have to bring their rows, which can be wider.
    const int64_t spare = device_->info().reserved_bytes * 4 + 4 * width_ * kRowsAtOnce;
    if (device_->info().taken_by(bytes()) + spare > device_->free_bytes()) {
      on_cpu_ = std::make_unique<cpu::GramMatrix>(width_);
      *fell_back_ = true;
      return;
    }
    sums_ = device_->allocate(bytes());
    device_->clear(sums_.get(), bytes());
  }

  std::shared_ptr<Device> device_;
  int64_t width_;
  std::shared_ptr<std::atomic<bool>> fell_back_;
  Allocation sums_;
  Buffer results_;
  std::unique_ptr<Gram> on_cpu_;
};

}  // namespace

std::unique_ptr<Gram> make_gram(std::shared_ptr<Device> device, int64_t width,
                                std::shared_ptr<std::atomic<bool>> fell_back) {
  return std::make_unique<DeviceGram>(std::move(device), width, std::move(fell_back));
}

}  // namespace tileq::cuda
