add_library(tileq_backends STATIC)
add_sources_in(tileq_backends . cpu cpu/kernels cpu/latent cuda)
target_link_libraries(tileq_backends PUBLIC tileq_ggml)

add_subdirectory(cuda)
