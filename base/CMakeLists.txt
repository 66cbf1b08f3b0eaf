add_library(tileq_base STATIC buffer.cpp cpu.cpp file_stamp.cpp mapped_file.cpp output_file.cpp
  parallel.cpp placeholder.cpp)
target_include_directories(tileq_base PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_features(tileq_base PUBLIC cxx_std_20)
target_link_libraries(tileq_base PUBLIC OpenMP::OpenMP_CXX)
