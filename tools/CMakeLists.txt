find_package(CLI11 REQUIRED)

add_library(tileq_tools STATIC)
add_sources_in(tileq_tools bench report)
compile_by_folder(tileq_tools)
target_link_libraries(tileq_tools PUBLIC tileq_pipeline tileq_cuda_emulator PRIVATE ${CMAKE_DL_LIBS})
# cuBLAS is loaded only when a benchmark wants it, so that nothing else needs it installed.
if(TILEQ_HAS_CUDA AND TARGET CUDA::cublas)
  target_include_directories(tileq_tools SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_source_files_properties(bench/cublas_baseline.cpp PROPERTIES COMPILE_DEFINITIONS TILEQ_HAS_CUBLAS)
  set(CMAKE_BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()

add_executable(tileq_command)
add_sources_in(tileq_command cli)
compile_by_folder(tileq_command)
target_link_libraries(tileq_command PRIVATE tileq_tools CLI11::CLI11)
target_compile_definitions(tileq_command PRIVATE TILEQ_VERSION="${PROJECT_VERSION}")
set_target_properties(tileq_command PROPERTIES OUTPUT_NAME tileq)
if(TILEQ_INSTALL)
  install(TARGETS tileq_command)
endif()
# It has no hot loops of its own.
target_compile_options(tileq_command PRIVATE $<$<CONFIG:Release>:-O1>)

precompile_common_headers(tileq_command <fmt/format.h> <nlohmann/json.hpp>)
