find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

add_library(tileq_tools STATIC
  text/table.cpp text/text.cpp
  tokenizer/bpe.cpp tokenizer/pre_tokenizer.cpp tokenizer/tokenizer.cpp
  models/architecture.cpp models/model.cpp models/model_graph.cpp models/random_model.cpp
  checkpoint/checkpoint.cpp checkpoint/config.cpp checkpoint/safetensors.cpp
  checkpoint/vocabulary.cpp
  quantize/quantize.cpp quantize/recipe.cpp
  evaluate/logits_file.cpp evaluate/matmul_bench.cpp evaluate/model_bench.cpp
  evaluate/perplexity.cpp evaluate/sampler.cpp)
target_link_libraries(tileq_tools
  PUBLIC tileq_backends fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC)

add_executable(tileq_command
  cli/bench_commands.cpp cli/common.cpp cli/file_commands.cpp cli/main.cpp
  cli/perplexity_command.cpp cli/quantize_commands.cpp cli/text_commands.cpp)
target_link_libraries(tileq_command PRIVATE tileq_tools CLI11::CLI11)
target_compile_definitions(tileq_command PRIVATE TILEQ_VERSION="${PROJECT_VERSION}")
set_target_properties(tileq_command PROPERTIES OUTPUT_NAME tileq)
