#include "backends/cuda/step.h"
#include "base/arithmetic.h"

namespace tileq::cuda {

std::shared_ptr<const Matrix> Builder::matrix(const Tensor& tensor) {
  std::shared_ptr<Matrix>& held = matrices_[&tensor];
  if (!held) {
    held = std::make_shared<Matrix>(tensor);
    load_order_.push_back(&tensor);
  }
  return held;
}

std::shared_ptr<const Matrix> Builder::factor(const Tensor& tensor, NodeId input) {
  auto result = matrix(tensor);
  factors_[input].push_back(matrices_.at(&tensor).get());
  return result;
}

std::shared_ptr<Reservation> Builder::reserve(int64_t bytes, int64_t Program::Memory::*account) {
  pending_.push_back({std::make_shared<Reservation>(Reservation{bytes}), account});
  return pending_.back().reservation;
}

std::shared_ptr<const Reservation> Builder::constants(std::span<const std::byte> bytes) {
  auto reservation = reserve(std::ssize(bytes), &Program::Memory::weights);
  pending_.back().values.assign(bytes.begin(), bytes.end());
  return reservation;
}

std::shared_ptr<const Reservation> Builder::floats(const std::vector<float>& values) {
  return constants(std::as_bytes(std::span(values)));
}

std::shared_ptr<const Reservation> Builder::vector(const Tensor* tensor) {
  return floats(finite_vector(tensor));
}

std::shared_ptr<const Reservation> Builder::zeroed_cache(int64_t bytes) {
  return reserve(bytes, &Program::Memory::cache);
}

std::shared_ptr<const Reservation> Builder::buffer(int64_t bytes) {
  return reserve(bytes, &Program::Memory::buffers);
}

std::shared_ptr<const Reservation> Builder::scratch(int64_t bytes) {
  if (!scratch_) scratch_ = reserve(0, &Program::Memory::buffers);
  scratch_->bytes = std::max(scratch_->bytes, bytes);
  return scratch_;
}

Program::Memory Builder::load(int threads) {
  Program::Memory memory{.buffers = multiplier_.bytes()};
  int64_t total = device().reserved_bytes + device().taken_by(memory.buffers);
  const auto count = [&](int64_t& account, int64_t bytes) {
    account += bytes;
    total += device().taken_by(bytes);
  };
  for (const auto& [tensor, matrix] : matrices_) count(memory.weights, matrix->bytes());
  for (const Pending& each : pending_) count(memory.*each.account, each.reservation->bytes);
  if (const int64_t free = device_.free_bytes(); total > free) {
    const auto mebibytes = [](int64_t bytes) { return concat(ceil_div(bytes, 1 << 20), " MiB"); };
    throw SystemError(
        concat("this needs ", mebibytes(total), " on the GPU (weights ", mebibytes(memory.weights),
               ", KV cache ", mebibytes(memory.cache), ", buffers ", mebibytes(memory.buffers),
               "), but ", device().name, " has ", free >> 20,
               " MiB free; use fewer layers on it, a shorter context or a smaller batch"));
  }

  multiplier_.allocate();
  for (const Pending& each : pending_) {
    Reservation& reservation = *each.reservation;
    if (reservation.bytes == 0) continue;
    reservation.memory = device_.allocate(reservation.bytes);
    if (each.account == &Program::Memory::cache) {
      device_.clear(reservation.memory.get(), reservation.bytes);
    } else if (!each.values.empty()) {
      device_.upload(reservation.memory.get(), each.values.data(), reservation.bytes);
    }
  }
  for (const Tensor* tensor : load_order_) matrices_[tensor]->sample(*tensor, threads);
  for (const auto& [input, factors] : factors_) {
    for (size_t i = 0; i < factors.size(); ++i) {
      for (size_t j = 0; j < i; ++j) factors[i]->share_input_with(*factors[j]);
    }
  }
  for (const Tensor* tensor : load_order_) matrices_[tensor]->upload(*tensor, device_, threads);
  device_.finish();
  return memory;
}

}  // namespace tileq::cuda
