#include "base/cancel.h"

#include <utility>

#include "base/error.h"

namespace tileq {
namespace {

thread_local const std::atomic<bool>* current = nullptr;

}  // namespace

CancelScope::CancelScope(const std::atomic<bool>* flag) : outer_(std::exchange(current, flag)) {}

CancelScope::~CancelScope() { current = outer_; }

const std::atomic<bool>* CancelScope::flag() { return current; }

void check_cancelled() {
  if (current != nullptr && *current) throw Cancelled();
}

}  // namespace tileq
