#include "backends/cuda/matrix.h"

#include <cmath>

#include "backends/cuda/layout_list.h"
#include "backends/cuda/packing.h"
#include "base/arithmetic.h"
#include "base/half.h"
#include "base/parallel.h"

namespace tileq::cuda {
namespace {

constexpr int64_t kMaxRows = 1 << 26;  // Kernels count rows in an int.

}  // namespace

Matrix::Matrix(const Weights& weights)
    : weights_(weights), layout_(Layout::of(*weights.tensor->format)) {
  const Tensor& tensor = *weights.tensor;
  const int64_t own_rows = stored_row(weights.rows() - 1, parts() - 1) + 1;
  const int64_t rows = tensor.matrices() * round_up(own_rows, kRowPanelHeight);
  if (rows > kMaxRows) {
    fail("tensor ", tensor.name, " has ", tensor.rows(), " rows, but CUDA's limit is ",
         weights.up != nullptr ? kMaxRows / 2 : kMaxRows);
  }
  matrices_ = static_cast<int>(tensor.matrices());
  view_.rows = static_cast<int>(own_rows);
  view_.branch = kLayouts.branch_of(layout_);
  view_.columns = static_cast<int>(tensor.columns());
  view_.tile_columns = static_cast<int>(ceil_div(tensor.columns(), kTileColumns));
  tiles_bytes_ = layout_.tile_at(rows, 0, view_.tile_columns);
  view_.tile_bytes = layout_.tile_bytes();
  view_.book_bytes = layout_.book_bytes();
  const std::span<const int8_t> table = tensor.format->coding.table();
  const auto real = tensor.format->coding.get<RealLevels>();
  for (size_t code = 0; code < table.size(); ++code) {
    const auto set = [&](size_t first_word, uint32_t byte) {
      view_.table[first_word + code / 4] |= byte << (code % 4 * 8);
    };
    set(0, table[code] + layout_.offset);
    if (real.exact.empty()) continue;
    const Half level = to_half(real.exact[code] * real.scale);
    set(kLowBytesTable, level.bits & 255);
    set(kHighBytesTable, level.bits >> 8);
    has_coarse_levels_ |= std::fabs(static_cast<float>(table[code]) - to_float(level)) >
                          kMaxRoundingError * std::fabs(to_float(level));
  }
}

int64_t Matrix::stored_row(int64_t row, size_t part) const {
  return parts() == 1 ? row : row / 8 * kTileRows + static_cast<int64_t>(part) * 8 + row % 8;
}

std::vector<float> Matrix::arrange_bias(const Tensor* bias, const Tensor* up_bias) const {
  if (bias == nullptr && up_bias == nullptr) return {};
  std::vector<float> arranged(int64_t{matrices_} * view_.padded_rows());
  const int64_t rows = weights_.rows();
  for (const size_t part : {0, 1}) {
    const std::vector<float> values = finite_vector(part == 0 ? bias : up_bias);
    const int64_t halves = weights_.has_halves ? 2 : 1;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      arranged[i / rows / halves * view_.padded_rows() +
               stored_row(i % rows, part + i / rows % halves)] = values[i];
    }
  }
  return arranged;
}

void Matrix::sample(int threads) {
  const Tensor& tensor = *weights_.tensor;
  energies_ = {tensor, threads};
  if (weights_.up != nullptr) energies_.lower_to({*weights_.up, threads});
  if (!has_coarse_levels_) return;
  const BlockPowers weakest{.signal = std::ranges::min(energies_.values()), .squares = 1};
  needs_real_levels_ = weakest.is_too_coarse(1 / tensor.format->coding.get<RealLevels>().scale);
}

void Matrix::share_input_with(Matrix& other) {
  if (!layout_.is_coded() || energies_.values().size() != other.energies_.values().size()) return;
  energies_.lower_to(other.energies_);
  other.energies_ = energies_;
}

MatrixView Matrix::view_at(const uint8_t* memory) const {
  MatrixView view = view_;
  view.tiles = memory;
  view.book = memory + tiles_bytes_;
  if (has_row_scales()) view.row_scales = reinterpret_cast<const float*>(memory + row_scales_at());
  if (layout_.is_coded()) view.energies = reinterpret_cast<const float*>(memory + energies_at());
  return view;
}

Matrix::Piece Matrix::pack_piece(int64_t matrix, int64_t first, int64_t count) const {
  const int64_t stored_rows = round_up(stored_row(count - 1, 0) + 1, kRowPanelHeight);
  Piece piece{matrix * view_.padded_rows() + stored_row(first, 0),
              std::vector<uint8_t>(layout_.tile_at(stored_rows, 0, view_.tile_columns)),
              std::vector<float>(stored_rows)};
  for (size_t part = 0; part < parts(); ++part) {
    const Tensor& tensor = part == 1 && weights_.up != nullptr ? *weights_.up : *weights_.tensor;
    const int64_t first_row = matrix * tensor.matrix_rows() + first +
                              (weights_.has_halves && part == 1 ? weights_.rows() : 0);
    const std::vector<uint8_t> bytes = tensor.read(first_row, count);
    if (!layout_.is_coded()) tensor.check_finite(bytes, first_row);
    for (int64_t r = 0; r < count; ++r) {
      const PackedRow row = pack_row(*tensor.format, &bytes[r * tensor.row_bytes()],
                                     tensor.columns(), stored_row(r, part), piece.tiles.data());
      if (!row.has_finite_terms) tensor.check_finite(bytes, first_row);
      piece.scales[stored_row(r, part)] = row.scale;
    }
  }
  return piece;
}

void Matrix::pack(int threads,
                  const std::function<void(int64_t, std::span<const std::byte>)>& write) {
  const Tensor& first = *weights_.tensor;
  if (energies_.values().empty()) sample(threads);
  if (layout_.is_coded()) write(energies_at(), std::as_bytes(energies_.values()));
  if (layout_.book_bytes() > 0) {
    const std::vector<uint32_t> book = layout_.has_book()
                                           ? pack_book(layout_, first.format->coding)
                                           : std::vector(view_.table, std::end(view_.table));
    write(tiles_bytes_, std::as_bytes(std::span(book)).first(layout_.book_bytes()));
  }
  const int64_t step = round_up(first.rows_per_piece(), kRowPanelHeight);
  const int64_t pieces = ceil_div(weights_.rows(), step);
  // Only this thread writes. CUDA would set up GPU 0 for any other that called it.
  std::vector<Piece> packed(int64_t{4} * threads);
  for (int64_t done = 0; done < matrices_ * pieces; done += std::ssize(packed)) {
    const int64_t count = std::min(std::ssize(packed), matrices_ * pieces - done);
    parallel_for(threads, count, [&](int64_t i) {
      const int64_t within = (done + i) % pieces * step;
      packed[i] = pack_piece((done + i) / pieces, within, std::min(step, weights_.rows() - within));
    });
    for (const Piece& piece : std::span(packed).first(count)) {
      write(layout_.tile_at(piece.first_row, 0, view_.tile_columns),
            std::as_bytes(std::span(piece.tiles)));
      if (has_row_scales())
        write(row_scales_at() + 4 * piece.first_row, std::as_bytes(std::span(piece.scales)));
    }
  }
}

void Matrix::upload(Device& device, int threads) {
  memory_ = device.allocate(bytes());
  view_ = view_at(memory_.get());
  pack(threads, [&](int64_t at, std::span<const std::byte> piece) {
    device.upload(memory_.get() + at, piece.data(), std::ssize(piece));
  });
}

void Matrix::keep_on_host(Device& device, int threads) {
  memory_ = device.allocate_on_host(bytes());
  pack(threads, [&](int64_t at, std::span<const std::byte> piece) {
    std::memcpy(memory_.get() + at, piece.data(), piece.size());
  });
}

MatrixView Matrix::stream(Device& device, uint8_t* to) const {
  device.upload(to, memory_.get(), bytes());
  return view_at(to);
}

Matrix Matrix::copy(Device& device) const {
  Matrix other = *this;
  other.memory_ = device.allocate(bytes());
  other.view_ = view_at(other.memory_.get());
  device.copy(other.memory_.get(), memory_.get(), bytes());
  return other;
}

}  // namespace tileq::cuda
