pkg_check_modules(XXHASH REQUIRED libxxhash)

add_library(tileq_ggml STATIC)
add_sources_in(tileq_ggml .)
compile_by_folder(tileq_ggml)
target_link_libraries(tileq_ggml PUBLIC tileq_quants)
target_include_directories(tileq_ggml SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})
