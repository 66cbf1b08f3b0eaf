# On Windows, the rest of libtileq's tests join those of the kernels.
target_sources(tileq_tests PRIVATE
  base/system_test.cpp quants/grouped_test.cpp ggml/gguf_test.cpp ggml/graph_test.cpp
  api/api_test.cpp api/callers_test.cpp api/paths_test.cpp api/products_test.cpp
  api/programs_test.cpp)
target_link_libraries(tileq_tests PRIVATE tileq_api)
link_runtimes_statically(tileq_tests)
foreach(suite base formats threads gguf graph api)
  add_test(NAME ${suite} COMMAND tileq_tests --test-suite=${suite})
endforeach()
add_tests_for_each_isa(encode panel matmul ops)

# The manual's C examples: one through the DLL, and one through the archive.
enable_language(C)
set(model ${CMAKE_CURRENT_SOURCE_DIR}/data/written-by-0.1.gguf)
add_executable(multiply ../api/examples/multiply.c)
target_link_libraries(multiply PRIVATE tileq)
add_test(NAME example.multiply COMMAND multiply ${model} blk.0.ffn_up.weight)
set_tests_properties(example.multiply PROPERTIES PASS_REGULAR_EXPRESSION "results, off by 0\\.")
add_executable(graph ../api/examples/graph.c)
target_link_libraries(graph PRIVATE tileq_static)
link_runtimes_statically(graph)
add_test(NAME example.graph COMMAND graph ${model})

add_executable(product_speed api/linking/product_speed.cpp)
target_link_libraries(product_speed PRIVATE tileq)
link_runtimes_statically(product_speed)
