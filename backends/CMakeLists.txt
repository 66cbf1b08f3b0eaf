add_library(tileq_backends STATIC)
add_sources_in(tileq_backends . cpu cpu/attention cpu/kernels cpu/latent cuda)
# The CPU's files stay apart, since its kernels are each compiled for an instruction set.
get_target_property(apart tileq_backends SOURCES)
list(FILTER apart EXCLUDE REGEX "/backends/cuda/[^/]*$")
set_source_files_properties(${apart} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
compile_by_folder(tileq_backends)
target_link_libraries(tileq_backends PUBLIC tileq_ggml)

add_subdirectory(cuda)
