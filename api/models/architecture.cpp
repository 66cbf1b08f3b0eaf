#include "models/architecture.h"

#include <tileq_models.h>

#include <algorithm>

#include "api/boundary.h"

using namespace tileq;
using namespace tileq::api;

tileq_status tileq_architecture_for(const char* model_type, const char** architecture) {
  return guarded([&] {
    const Architecture* found = find_architecture_for(given(model_type, "model_type"));
    *given(architecture, "architecture") = found == nullptr ? nullptr : found->name.c_str();
  });
}

tileq_status tileq_architecture_pairs_rows(const char* architecture, int32_t* paired) {
  return guarded([&] {
    const Modules modules = architecture_named(given(architecture, "architecture")).modules({});
    *given(paired, "paired") = std::ranges::count(modules, &with_paired_rows, &Module::reshape) > 0;
  });
}
