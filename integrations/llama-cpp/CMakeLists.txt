# libggml-tileq.so. A project of its own, since it is built again for each release of ggml. It uses
# the tileq that is installed at -Dtileq_ROOT, and otherwise builds it from this checkout.
cmake_minimum_required(VERSION 3.21)
project(ggml-tileq LANGUAGES CXX)

set(GGML_SOURCE "" CACHE PATH "The folder `ggml` in the source of the llama.cpp that will load it")
set(GGML_RELEASE "" CACHE STRING "The release of ggml to accept, if not that of GGML_SOURCE")
if(NOT EXISTS ${GGML_SOURCE}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "-DGGML_SOURCE must name the folder `ggml` in llama.cpp's source, and "
                      "`${GGML_SOURCE}` has no src/ggml-backend-impl.h")
endif()
if(NOT GGML_RELEASE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${GGML_SOURCE}/CMakeLists.txt)
  file(STRINGS ${GGML_SOURCE}/CMakeLists.txt numbers REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM numbers REPLACE "[^0-9]" "")
  list(JOIN numbers . GGML_RELEASE)
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

if(tileq_ROOT)
  find_package(tileq 0.1 REQUIRED)
else()
  set(TILEQ_CUDA OFF CACHE BOOL "The plug-in uses only the CPU kernels")
  add_subdirectory(../.. tileq EXCLUDE_FROM_ALL)
endif()

# ggml's own symbols come from the program that loads it.
add_library(ggml-tileq MODULE plugin.cpp products.cpp threads.cpp weights.cpp)
target_include_directories(ggml-tileq SYSTEM PRIVATE ${GGML_SOURCE}/include ${GGML_SOURCE}/src)
target_compile_definitions(ggml-tileq PRIVATE TILEQ_GGML_RELEASE="${GGML_RELEASE}")
# ggml's tables have many optional entries, and gain more.
target_compile_options(ggml-tileq PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
target_link_libraries(ggml-tileq PRIVATE tileq::tileq_static ${CMAKE_DL_LIBS})
# It stays loaded, because ggml's CPU backend is left with a pointer into it: see threads.h.
# Lazy binding lets a program without ggml start, though the plug-in is preloaded.
target_link_options(ggml-tileq PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete,-z,lazy)
install(TARGETS ggml-tileq LIBRARY DESTINATION lib)

# The tests need ggml's libraries, such as those of an installed llama.cpp.
option(TILEQ_PLUGIN_TESTS "Build the plug-in's tests" OFF)
if(TILEQ_PLUGIN_TESTS)
  find_package(doctest REQUIRED)
  find_library(GGML_REGISTRY ggml REQUIRED NO_CACHE)
  find_library(GGML_BASE ggml-base REQUIRED NO_CACHE)
  add_executable(plugin_test tests/plugin_test.cpp)
  target_include_directories(plugin_test SYSTEM PRIVATE ${GGML_SOURCE}/include ${GGML_SOURCE}/src)
  target_compile_definitions(plugin_test PRIVATE TILEQ_PLUGIN="$<TARGET_FILE:ggml-tileq>")
  target_compile_options(plugin_test PRIVATE -O1)
  target_link_libraries(plugin_test PRIVATE ${GGML_REGISTRY} ${GGML_BASE} doctest::doctest)
endif()
