find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(YAML_CPP REQUIRED IMPORTED_TARGET yaml-cpp)

add_library(tileq_models STATIC)
add_sources_in(tileq_models . architectures blocks checkpoint checkpoint/card checkpoint/quantized
  checkpoint/vocabulary text tokenizer)
compile_by_folder(tileq_models)
target_include_directories(tileq_models SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
target_link_libraries(tileq_models
  PUBLIC tileq_backends fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::YAML_CPP)
precompile_common_headers(tileq_models <fmt/format.h> <nlohmann/json.hpp>)
