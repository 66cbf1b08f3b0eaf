add_library(tileq_quants STATIC)
add_sources_in(tileq_quants . search search/codewords)
target_link_libraries(tileq_quants PUBLIC tileq_base)
