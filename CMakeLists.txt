cmake_minimum_required(VERSION 3.21)
project(tileq VERSION 0.1.0 LANGUAGES CXX)

option(TILEQ_BUILD_TOOLS "Build the tileq command" ${PROJECT_IS_TOP_LEVEL})
option(TILEQ_BUILD_TESTS "Build the tests; without the tools, only those of the kernels" ${TILEQ_BUILD_TOOLS})
option(TILEQ_CUDA "Build the CUDA backend, if the toolkit is there" ON)
option(TILEQ_FAIL_ON_SPILLS "Refuse a CUDA kernel that needs local memory" OFF)
option(TILEQ_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# No -m flags: see base/simd/target.h. Multiply-adds are fused only where the code says so, which
# keeps quantized bytes the same on every CPU.
set(flags -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno -fno-trapping-math
          $<$<BOOL:${TILEQ_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")

# Not for Clang, whose builds are also what clang-tidy reads, and so what finds a missing include.
function(precompile_common_headers target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <filesystem> <functional> <map>
      <memory> <random> <sstream> <vector> ${ARGN})
  endif()
endfunction()

include(backends/cuda/find_toolkit.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(PkgConfig REQUIRED)

add_subdirectory(base)
add_subdirectory(quants)
add_subdirectory(ggml)
add_subdirectory(backends)
if(TILEQ_BUILD_TOOLS)
  add_subdirectory(tools)
endif()
if(TILEQ_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
