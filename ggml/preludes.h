// The half of fuse() that concerns what steps read: see Fusions.
#pragma once

#include <vector>

#include "ggml/fusion.h"

namespace tileq {

// Of the node's matrix, or 0 if it has none.
int place_of(const Node& node, const Fusions& fusions);

// The other nodes, numbered afresh. None of them reads one that is dropped.
std::vector<Node> without(std::vector<Node> nodes, const std::vector<bool>& dropped);

// Each of the products becomes Columns of the joined one, for make_preludes to take away.
std::vector<Node> join_siblings(std::vector<Node> nodes, const Fusions& fusions);

// A node goes if all its readers can do its work.
std::vector<Node> make_preludes(std::vector<Node> nodes, const Fusions& fusions);

// Each Route comes right after the product that makes its scores, so one launch can do both.
std::vector<Node> with_routes_early(std::vector<Node> nodes);

}  // namespace tileq
