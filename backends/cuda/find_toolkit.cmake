# Sets TILEQ_HAS_CUDA and enables the language, if there is an nvcc that can build the kernels.
set(TILEQ_HAS_CUDA OFF)
if(NOT TILEQ_CUDA)
  return()
endif()

find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND)
  # An nvcc that rejects this machine's C++ compiler should not stop the CPU build.
  if(NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT CUDAToolkit_FOUND OR NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "tileq: building without CUDA, for want of a working nvcc 12.0 or later")
  return()
endif()

# Unless the user names others. Only code for sm_90 and later has dependent launch, and its PTX is
# kept for later GPUs. An sm_89 runs the code for sm_80, so its own, like that for sm_120, is made
# only to look for spills.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(earlier sm_80)
  set(later sm_90,compute_90)
  if(TILEQ_FAIL_ON_SPILLS)
    string(APPEND earlier ,sm_89)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      string(APPEND later ,sm_120)
    endif()
  endif()
  set(TILEQ_CUDA_TARGETS
    "-gencode=arch=compute_80,code=[${earlier}]" "-gencode=arch=compute_90,code=[${later}]")
  if(TILEQ_CUDA_QUICK AND NOT TILEQ_FAIL_ON_SPILLS)
    list(POP_FRONT TILEQ_CUDA_TARGETS)
  endif()
endif()
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Which does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(TILEQ_HAS_CUDA ON)
