find_package(doctest REQUIRED)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

add_executable(tileq_tests
  main.cpp support.cpp
  base/half_test.cpp base/system_test.cpp
  quants/encode_test.cpp quants/format_test.cpp quants/grouped_test.cpp
  ggml/gguf_test.cpp ggml/graph_test.cpp
  backends/cuda_plan_test.cpp backends/device_test.cpp backends/emulator_test.cpp
  backends/matmul_test.cpp backends/ops_test.cpp backends/panel_test.cpp
  backends/primitives_test.cpp backends/subject.cpp
  tools/checkpoint_test.cpp tools/evaluate_test.cpp tools/model_test.cpp tools/quantize_test.cpp
  tools/phi3_test.cpp tools/sentence_piece_test.cpp tools/text_test.cpp tools/tokenizer_test.cpp
  cli/command.cpp cli/commands_test.cpp cli/cuda_test.cpp cli/refusals_test.cpp
  cli/import_commands_test.cpp tools/import_test.cpp)
target_link_libraries(tileq_tests PRIVATE tileq_tools doctest::doctest PkgConfig::XXHASH)
target_compile_definitions(tileq_tests PRIVATE
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  TILEQ_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data"
  TILEQ_COMMAND="$<TARGET_FILE:tileq_command>")
# Optimizing the tests themselves would cost more time than it saves.
target_compile_options(tileq_tests PRIVATE $<$<CONFIG:Release>:-O1>)
add_dependencies(tileq_tests tileq_command)

foreach(suite base formats gguf graph checkpoint tokenizer text quantize evaluate commands refusals
              import cuda-plan emulator cuda-commands)
  add_test(NAME ${suite} COMMAND tileq_tests --test-suite=${suite})
endforeach()

foreach(isa scalar avx2 avx512 avx512-vbmi)
  foreach(suite encode panel matmul ops model)
    add_test(NAME ${suite}.${isa} COMMAND tileq_tests --test-suite=${suite})
    set_tests_properties(${suite}.${isa} PROPERTIES ENVIRONMENT TILEQ_ISA=${isa} SKIP_RETURN_CODE 77)
  endforeach()
endforeach()

add_test(NAME large.cuda-gpu COMMAND tileq_tests --test-suite=large)
set_tests_properties(large.cuda-gpu PROPERTIES ENVIRONMENT TILEQ_TEST_DEVICE=gpu SKIP_RETURN_CODE 77)

# Against an emulator, `primitives` shows only that its own code runs and does not depend on order.
foreach(device forward backward shuffled gpu small-gpu)
  foreach(suite matmul ops device primitives)
    add_test(NAME ${suite}.cuda-${device} COMMAND tileq_tests --test-suite=${suite})
    set_tests_properties(${suite}.cuda-${device} PROPERTIES
      ENVIRONMENT TILEQ_TEST_DEVICE=${device} SKIP_RETURN_CODE 77)
  endforeach()
endforeach()
