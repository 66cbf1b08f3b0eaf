add_library(tileq_quants STATIC)
add_sources_in(tileq_quants . search)
target_link_libraries(tileq_quants PUBLIC tileq_base)
