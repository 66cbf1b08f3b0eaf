pkg_check_modules(XXHASH REQUIRED libxxhash)

add_library(tileq_ggml STATIC
  backend.cpp checksums.cpp gguf_reader.cpp gguf_writer.cpp graph.cpp kernel_form.cpp memory_plan.cpp metadata.cpp
  mix.cpp model_data.cpp shards.cpp split_backend.cpp tensor.cpp value.cpp)
target_link_libraries(tileq_ggml PUBLIC tileq_quants)
target_include_directories(tileq_ggml SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})
