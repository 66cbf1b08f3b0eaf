cmake_minimum_required(VERSION 3.21)
project(tileq VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Quantized LLM weights: formats, matmul kernels and GGUF files")

option(TILEQ_BUILD_TOOLS "Build the tileq command" ${PROJECT_IS_TOP_LEVEL})
option(TILEQ_BUILD_TESTS "Build the tests; without the tools, only those of the kernels" ${TILEQ_BUILD_TOOLS})
option(TILEQ_INSTALL "Install the libraries and the header, and offer packages" ${PROJECT_IS_TOP_LEVEL})
option(TILEQ_CUDA "Build the CUDA backend, if the toolkit is there" ON)
option(TILEQ_MPI "Let the tileq command share a job among the ranks of mpirun" OFF)
option(TILEQ_FAIL_ON_SPILLS "Refuse a CUDA kernel that needs local memory" OFF)
option(TILEQ_CUDA_QUICK "Compile the CUDA kernels only for sm_90, unless looking for spills" OFF)
option(TILEQ_FUZZ "Build tileq_fuzz, which needs Clang" OFF)
option(TILEQ_UNITY "Compile the files of a folder together" ON)
option(TILEQ_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# The same objects serve the command and both forms of the library, which shows only its C API.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# No -m flags: see base/simd/target.h. Multiply-adds are fused only where the code says so, which
# keeps quantized bytes the same on every CPU.
set(flags -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno -fno-trapping-math
          $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique> $<$<BOOL:${TILEQ_WERROR}>:-Werror>)
# Without a build type, as a parent project may have, the kernels would not be optimized at all.
list(APPEND flags $<$<CONFIG:>:-O3>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")

function(precompile_common_headers target)
  target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <filesystem> <functional> <map>
    <memory> <random> <sstream> <vector> ${ARGN})
endfunction()

# Every C++ file of those folders, so that a new file needs no line here.
function(add_sources_in target)
  foreach(folder ${ARGN})
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    target_sources(${target} PRIVATE ${sources})
    string(MAKE_C_IDENTIFIER "in_${folder}" group)
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Each of those folders is then one translation unit, which takes under half the time.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TILEQ_UNITY} UNITY_BUILD_MODE GROUP)
endfunction()

if(WIN32)
  include(base/os/windows.cmake)
endif()
include(backends/cuda/find_toolkit.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(PkgConfig REQUIRED)

add_subdirectory(base)
add_subdirectory(quants)
add_subdirectory(ggml)
add_subdirectory(backends)
if(TILEQ_BUILD_TOOLS)
  add_subdirectory(models)
  add_subdirectory(pipeline)
endif()
add_subdirectory(api)
if(TILEQ_BUILD_TOOLS)
  add_subdirectory(tools)
  add_subdirectory(gguf-py)
endif()
if(TILEQ_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
