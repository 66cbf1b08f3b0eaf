// The options of llama.cpp's and ik_llama.cpp's programs that tileq does not have.
#pragma once

#include <string>
#include <string_view>

namespace tileq::cli {

// Options that are treated alike.
struct PeerOptions {
  // One program follows it with 0, 1, on or off, and another does not.
  static constexpr int kSwitch = -1;

  std::string_view commands;  // These lists are parted by spaces.
  std::string_view names;
  int values = 0;
  // The values with which the option cannot change our result: "*" for any, and "" for none.
  std::string_view harmless;
  std::string_view reason;  // Why it is ignored, or else why it is refused.

  bool is_harmless(const std::string& value) const;
};

// Null if neither peer has it for that command.
const PeerOptions* find_peer_option(std::string_view command, std::string_view name);

// Our name for an option that we do have, or else `name` itself.
std::string_view own_name(std::string_view name);

}  // namespace tileq::cli
