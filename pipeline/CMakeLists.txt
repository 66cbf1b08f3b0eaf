find_package(Eigen3 REQUIRED NO_MODULE)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.1)

add_library(tileq_pipeline STATIC)
add_sources_in(tileq_pipeline . calibrate chat evaluate jobs python quantize sweep)
target_sources(tileq_pipeline PRIVATE os/posix.cpp)
compile_by_folder(tileq_pipeline)
# With a copy of the Python package's workers, the bare program needs only what they import.
foreach(module serve conversation template hub)
  set(path ${PROJECT_SOURCE_DIR}/gguf-py/tileq/_workers/${module}.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} ${module}_source)
endforeach()
configure_file(python/sources.cpp.in sources.cpp @ONLY)
target_sources(tileq_pipeline PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/sources.cpp)
set_source_files_properties(jobs/compare.cpp jobs/quantize_source.cpp jobs/text_runner.cpp
  PROPERTIES COMPILE_DEFINITIONS TILEQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(tileq_pipeline PUBLIC tileq_models PRIVATE Eigen3::Eigen PkgConfig::HWLOC)
precompile_common_headers(tileq_pipeline <fmt/format.h>)
