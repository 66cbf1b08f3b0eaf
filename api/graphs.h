#pragma once

#include <tileq.h>

#include "ggml/graph.h"

namespace tileq::api {

// Refuses null, and repeats the first refusal that building the graph met.
const Graph& graph_of(const tileq_graph* graph);

}  // namespace tileq::api
