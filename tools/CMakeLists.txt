find_package(CLI11 REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(YAML_CPP REQUIRED IMPORTED_TARGET yaml-cpp)

add_library(tileq_tools STATIC
  text/plot.cpp text/table.cpp text/text.cpp text/text_file.cpp
  tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/merge_table.cpp tokenizer/pre_tokenizer.cpp
  tokenizer/sentence_piece.cpp tokenizer/tokenizer.cpp
  models/architecture.cpp models/model.cpp models/model_graph.cpp models/random_model.cpp
  models/random_weights.cpp models/rope.cpp models/engines.cpp
  checkpoint/bitsandbytes.cpp checkpoint/checkpoint.cpp checkpoint/config.cpp
  checkpoint/experts.cpp checkpoint/fused_gates.cpp checkpoint/gptq.cpp checkpoint/json_file.cpp
  checkpoint/module_parts.cpp checkpoint/places.cpp
  checkpoint/piece_model.cpp checkpoint/piece_vocabulary.cpp checkpoint/quantization_config.cpp
  checkpoint/quantized.cpp checkpoint/safetensors.cpp checkpoint/token_list.cpp
  checkpoint/vocabulary.cpp checkpoint/byte_vocabulary.cpp checkpoint/special_tokens.cpp
  checkpoint/chat_templates.cpp checkpoint/tokenizer_files.cpp checkpoint/generation_config.cpp
  checkpoint/model_card.cpp checkpoint/model_id.cpp checkpoint/rope_config.cpp checkpoint/weights.cpp
  checkpoint/holes.cpp
  calibrate/cholesky.cpp calibrate/covariance.cpp calibrate/coverage.cpp calibrate/imatrix.cpp
  calibrate/imatrix_file.cpp calibrate/walk.cpp
  quantize/budget.cpp quantize/cook.cpp quantize/overrides.cpp
  quantize/partial_file.cpp quantize/prior.cpp quantize/quantize.cpp quantize/recipe.cpp quantize/rules.cpp
  quantize/sensitivity.cpp quantize/splitting.cpp quantize/target.cpp
  evaluate/baseline.cpp evaluate/divergence_report.cpp
  evaluate/cpu_bench.cpp evaluate/cublas_baseline.cpp evaluate/device_bench.cpp
  evaluate/logits_file.cpp evaluate/matmul_bench.cpp evaluate/model_bench.cpp
  evaluate/perplexity.cpp evaluate/sampler.cpp)
target_link_libraries(tileq_tools
  PUBLIC tileq_backends tileq_cuda_emulator fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE Eigen3::Eigen PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::YAML_CPP ${CMAKE_DL_LIBS})
# cuBLAS is loaded only when a benchmark wants it, so that nothing else needs it installed.
if(TILEQ_HAS_CUDA AND TARGET CUDA::cublas)
  target_include_directories(tileq_tools SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_source_files_properties(evaluate/cublas_baseline.cpp PROPERTIES COMPILE_DEFINITIONS TILEQ_HAS_CUBLAS)
  set(CMAKE_BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()

add_executable(tileq_command
  cli/bench_command.cpp cli/bench_matmul_command.cpp cli/common.cpp cli/compare_command.cpp
  cli/file_commands.cpp cli/imatrix_command.cpp cli/main.cpp cli/perplexity_command.cpp
  cli/quantize_commands.cpp cli/quantize_inputs.cpp cli/quantize_report.cpp cli/text_commands.cpp
  cli/text_input.cpp cli/process.cpp cli/peer_options.cpp cli/words.cpp cli/options.cpp)
target_link_libraries(tileq_command PRIVATE tileq_tools CLI11::CLI11)
target_compile_definitions(tileq_command PRIVATE TILEQ_VERSION="${PROJECT_VERSION}")
set_target_properties(tileq_command PROPERTIES OUTPUT_NAME tileq)
if(TILEQ_INSTALL)
  install(TARGETS tileq_command)
endif()
# It has no hot loops of its own.
target_compile_options(tileq_command PRIVATE $<$<CONFIG:Release>:-O1>)

foreach(target tileq_tools tileq_command)
  precompile_common_headers(${target} <fmt/format.h> <nlohmann/json.hpp>)
endforeach()
