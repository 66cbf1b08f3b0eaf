add_library(tileq_both_libraries OBJECT both_libraries.cpp)
target_include_directories(tileq_both_libraries PRIVATE ${PROJECT_SOURCE_DIR}/api/include)

foreach(order tileq+tileq-models tileq-models+tileq tileq_static+tileq-models)
  string(REPLACE + ";" libraries ${order})
  add_executable(linked_${order})
  target_link_libraries(linked_${order} PRIVATE tileq_both_libraries ${libraries})
  target_link_options(linked_${order} PRIVATE $<$<NOT:$<PLATFORM_ID:Darwin>>:LINKER:--no-as-needed>)
  add_test(NAME linking.${order}
           COMMAND linked_${order} ${PROJECT_SOURCE_DIR}/tests/data/written-by-0.1.gguf)
endforeach()

add_executable(product_speed product_speed.cpp)
target_link_libraries(product_speed PRIVATE tileq)
