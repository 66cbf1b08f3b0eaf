add_library(tileq_api OBJECT)
add_sources_in(tileq_api .)
target_include_directories(tileq_api PUBLIC include)
target_link_libraries(tileq_api PUBLIC tileq_backends)
set_source_files_properties(boundary.cpp PROPERTIES COMPILE_DEFINITIONS TILEQ_VERSION="${PROJECT_VERSION}")

include(linking.cmake)

add_library(tileq SHARED)
target_link_libraries(tileq PRIVATE tileq_api)
export_only_c_api(tileq)
set_target_properties(tileq PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

add_whole_archive(tileq_static)
target_link_libraries(tileq_static INTERFACE ${static_needs})
set_target_properties(tileq_static PROPERTIES OUTPUT_NAME tileq LINKER_LANGUAGE CXX)

foreach(target tileq tileq_static)
  add_library(tileq::${target} ALIAS ${target})
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endforeach()

# It holds all of libtileq too, whose C++ symbols are hidden.
if(TILEQ_BUILD_TOOLS)
  add_library(tileq_models_api OBJECT)
  add_sources_in(tileq_models_api models)
  target_link_libraries(tileq_models_api PUBLIC tileq_api tileq_pipeline)

  add_library(tileq-models SHARED)
  target_link_libraries(tileq-models PRIVATE tileq_api tileq_models_api)
  export_only_c_api(tileq-models)
  target_include_directories(tileq-models INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  add_library(tileq::models ALIAS tileq-models)
  set_target_properties(tileq-models PROPERTIES EXPORT_NAME models
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endif()

if(TILEQ_INSTALL)
  include(install.cmake)
endif()
