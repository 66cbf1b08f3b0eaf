// All that the kernel templates include. It has to come before a target region, so that none of it
// is compiled for that target: see base/simd/target.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/kernels.h"
#include "backends/half_range.h"
#include "base/arithmetic.h"
#include "base/simd/isa_table.h"
#include "base/simd/plain_tiles.h"
#include "base/simd/target.h"
#include "quants/format_list.h"
