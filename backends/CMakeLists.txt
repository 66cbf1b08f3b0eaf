add_library(tileq_backends STATIC
  outliers.cpp
  cpu/activation_buffer.cpp cpu/attention.cpp cpu/backend.cpp cpu/block_product.cpp cpu/experts.cpp
  cpu/fusion.cpp cpu/matmul.cpp cpu/matrix.cpp cpu/multiplier.cpp cpu/panel.cpp cpu/plan.cpp
  cpu/row_steps.cpp cpu/team.cpp
  cpu/kernels/avx2.cpp cpu/kernels/avx_vnni.cpp cpu/kernels/avx512.cpp cpu/kernels/avx512_vbmi.cpp
  cpu/kernels/neon.cpp cpu/kernels/scalar.cpp)
target_link_libraries(tileq_backends PUBLIC tileq_ggml)

add_subdirectory(cuda)
