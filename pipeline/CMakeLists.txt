find_package(Eigen3 REQUIRED NO_MODULE)

add_library(tileq_pipeline STATIC)
add_sources_in(tileq_pipeline . calibrate evaluate jobs quantize)
set_source_files_properties(jobs/quantize.cpp PROPERTIES COMPILE_DEFINITIONS TILEQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(tileq_pipeline PUBLIC tileq_models PRIVATE Eigen3::Eigen)
precompile_common_headers(tileq_pipeline <fmt/format.h>)
