#pragma once

#include "backends/cuda/step.h"

namespace tileq::cuda {

Step step_for(const op::LatentAttention& attention, const Node& node, Builder& builder);
Step step_for(const op::EveryExpert& every, const Node& node, Builder& builder);

}  // namespace tileq::cuda
