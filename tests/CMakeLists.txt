if(TILEQ_HOST_HEADERS)
  add_library(doctest::doctest INTERFACE IMPORTED)
else()
  find_package(doctest REQUIRED)
endif()

add_executable(tileq_tests
  main.cpp support.cpp
  base/half_test.cpp
  quants/encode_test.cpp quants/format_test.cpp quants/interleaved_test.cpp
  backends/experts_test.cpp backends/fusion_test.cpp backends/matmul_test.cpp backends/ops_test.cpp
  backends/outliers_test.cpp backends/panel_test.cpp backends/state_test.cpp backends/subject.cpp
  backends/recurrent_test.cpp backends/latent_test.cpp backends/long_attention_test.cpp
  backends/threads_test.cpp)
target_link_libraries(tileq_tests PRIVATE doctest::doctest)
target_compile_definitions(tileq_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
set_source_files_properties(support.cpp PROPERTIES
  COMPILE_DEFINITIONS TILEQ_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
# Optimizing the tests themselves would cost more time than it saves.
target_compile_options(tileq_tests PRIVATE $<$<CONFIG:Release>:-O1>)
precompile_common_headers(tileq_tests <doctest/doctest.h> $<$<BOOL:${TILEQ_BUILD_TOOLS}>:<nlohmann/json.hpp$<ANGLE-R>>)
set_source_files_properties(main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

function(add_tests_for_each_isa)
  set(isa_table ${PROJECT_SOURCE_DIR}/base/simd/isa_table.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${isa_table})
  file(STRINGS ${isa_table} isas REGEX "IsaRow{\"")
  list(TRANSFORM isas REPLACE "^[^\"]*\"([^\"]+)\".*$" "\\1")
  foreach(isa ${isas})
    foreach(suite ${ARGN})
      add_test(NAME ${suite}.${isa} COMMAND tileq_tests --test-suite=${suite})
      set_tests_properties(${suite}.${isa} PROPERTIES ENVIRONMENT TILEQ_ISA=${isa} SKIP_RETURN_CODE 77)
    endforeach()
  endforeach()
endfunction()

# Those are the kernels' tests. They need no library built for the target, so they cross-compile.
if(NOT TILEQ_BUILD_TOOLS)
  target_sources(tileq_tests PRIVATE
    ../tools/bench/matmul_bench.cpp ../models/random_weights.cpp)
  target_link_libraries(tileq_tests PRIVATE tileq_backends)
  if(WIN32)
    include(windows.cmake)
    return()
  endif()
  foreach(suite base formats encode panel matmul ops threads)
    add_test(NAME ${suite} COMMAND tileq_tests --test-suite=${suite})
  endforeach()
  return()
endif()

set(fuzz_targets fuzz/inputs.cpp fuzz/seeds.cpp fuzz/targets.cpp)
target_sources(tileq_tests PRIVATE
  model_support.cpp
  base/system_test.cpp
  quants/grouped_test.cpp
  ggml/gguf_test.cpp ggml/graph_test.cpp
  backends/cuda_plan_test.cpp backends/device_test.cpp backends/emulator_test.cpp
  backends/fused_steps_test.cpp backends/primitives_test.cpp backends/self_check_test.cpp
  backends/wgmma_test.cpp
  tools/plot_test.cpp tools/text_test.cpp fuzz/replay_test.cpp ${fuzz_targets})
add_sources_in(tileq_tests api cli models pipeline)
compile_by_folder(tileq_tests)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
target_link_libraries(tileq_tests PRIVATE tileq_api tileq_models_api tileq_tools PkgConfig::XXHASH)
target_compile_definitions(tileq_tests PRIVATE TILEQ_HAS_EMULATOR TILEQ_HAS_MODELS)
set_source_files_properties(cli/command.cpp PROPERTIES
  COMPILE_DEFINITIONS TILEQ_COMMAND="$<TARGET_FILE:tileq_command>")
add_dependencies(tileq_tests tileq_command)
add_subdirectory(api/linking)

# scripts/test-cute names the folder of CuTe's headers.
if(TILEQ_CUTE)
  add_executable(tileq_cute_tests EXCLUDE_FROM_ALL backends/cute_test.cpp)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE since_cuda_13)
  target_include_directories(tileq_cute_tests SYSTEM PRIVATE
    ${TILEQ_CUTE} ${CUDAToolkit_INCLUDE_DIRS} ${since_cuda_13})
  target_link_libraries(tileq_cute_tests PRIVATE tileq_cuda_emulator doctest::doctest)
  target_compile_options(tileq_cute_tests PRIVATE -O0)
endif()

if(TILEQ_FUZZ)
  add_executable(tileq_fuzz fuzz/fuzzer.cpp support.cpp ${fuzz_targets})
  target_link_libraries(tileq_fuzz PRIVATE tileq_tools doctest::doctest -fsanitize=fuzzer)
  # Tracing the kernels would slow them, and guide nothing.
  foreach(target tileq_ggml tileq_models tileq_pipeline)
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()

foreach(suite base formats gguf graph checkpoint tokenizer text quantize evaluate commands refusals
              chat ladder sweep long-jobs
              calibrate quantizing shards strangers import cuda-plan emulator cuda-commands
              threads mixture limits api replay damage engines interruptions peer-options
              families family-commands repack self-checks placement)
  add_test(NAME ${suite} COMMAND tileq_tests --test-suite=${suite})
endforeach()

# scripts/build-mpi makes a build that has these.
if(TILEQ_MPI)
  add_test(NAME mpi COMMAND tileq_tests --test-suite=mpi)
  set_tests_properties(mpi PROPERTIES LABELS long ENVIRONMENT TILEQ_TEST_MPIEXEC=${MPIEXEC_EXECUTABLE})
endif()

add_tests_for_each_isa(encode panel matmul ops model)

add_test(NAME large.cuda-gpu COMMAND tileq_tests --test-suite=large)
set_tests_properties(large.cuda-gpu PROPERTIES ENVIRONMENT TILEQ_TEST_DEVICE=gpu SKIP_RETURN_CODE 77)

foreach(device forward backward shuffled gpu small-gpu)
  foreach(suite matmul ops device primitives)
    add_test(NAME ${suite}.cuda-${device} COMMAND tileq_tests --test-suite=${suite})
    set_tests_properties(${suite}.cuda-${device} PROPERTIES
      ENVIRONMENT TILEQ_TEST_DEVICE=${device} SKIP_RETURN_CODE 77)
  endforeach()
endforeach()

foreach(device shuffled backward)
  add_test(NAME wgmma.cuda-${device} COMMAND tileq_tests --test-suite=wgmma)
  set_tests_properties(wgmma.cuda-${device} PROPERTIES ENVIRONMENT TILEQ_TEST_DEVICE=${device})
endforeach()

# Tests run side by side. OpenMP's idle threads would spin on the cores that the others wait for.
get_property(all_tests DIRECTORY PROPERTY TESTS)
set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT OMP_WAIT_POLICY=passive)
# Jobs that they stop leave work in the cache.
set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache)

# A third order of the emulator's threads, which only scripts/test-slow runs.
set_tests_properties(matmul.cuda-backward ops.cuda-backward device.cuda-backward wgmma.cuda-backward
  PROPERTIES LABELS slow)
# .ci/run adds these to what scripts/test runs.
set_tests_properties(family-commands cuda-commands limits ladder long-jobs
  encode.scalar ops.scalar model.scalar matmul.amx-plain
  matmul.cuda-shuffled ops.cuda-shuffled device.cuda-shuffled
  PROPERTIES LABELS long)
# The twin of AMX has the scalar row's other kernels. CI runs only its matmul suite.
set_tests_properties(encode.amx-plain panel.amx-plain ops.amx-plain model.amx-plain
  PROPERTIES LABELS slow)
