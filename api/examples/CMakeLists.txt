# A project of its own, which can be copied anywhere. It uses an installed tileq or, given
# -DTILEQ_GIT=URL, builds the library from there.
cmake_minimum_required(VERSION 3.21)
project(tileq_examples LANGUAGES C)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wpedantic>")

if(TILEQ_GIT)
  include(FetchContent)
  FetchContent_Declare(tileq GIT_REPOSITORY ${TILEQ_GIT} GIT_TAG HEAD)
  FetchContent_MakeAvailable(tileq)
else()
  find_package(tileq 0.1 REQUIRED)
endif()

add_executable(multiply multiply.c)
target_link_libraries(multiply PRIVATE tileq::tileq m)

add_executable(graph graph.c)
target_link_libraries(graph PRIVATE tileq::tileq_static)

# A build of libtileq alone, such as the fetched one, lacks it.
if(TARGET tileq::models)
  add_executable(quantize quantize.c)
  target_link_libraries(quantize PRIVATE tileq::models)
endif()

find_path(GGML_INCLUDE ggml-cpu.h)
find_library(GGML_BASE ggml-base)
find_library(GGML_CPU ggml-cpu)
if(GGML_INCLUDE AND GGML_BASE AND GGML_CPU)
  add_executable(ggml_host ggml_host.c)
  target_include_directories(ggml_host SYSTEM PRIVATE ${GGML_INCLUDE})
  target_link_libraries(ggml_host PRIVATE tileq::tileq ${GGML_CPU} ${GGML_BASE})
endif()
