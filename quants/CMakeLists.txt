add_library(tileq_quants STATIC
  decode.cpp encode.cpp engine.cpp foreign.cpp format.cpp grouped.cpp grouped_formats.cpp
  search/feedback_search.cpp search/groups.cpp search/kernels_avx2.cpp search/kernels_avx512.cpp
  search/rounding.cpp search/row_search.cpp)
target_link_libraries(tileq_quants PUBLIC tileq_base)
