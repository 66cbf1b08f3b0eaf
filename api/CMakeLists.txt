add_library(tileq_api OBJECT)
add_sources_in(tileq_api .)
target_include_directories(tileq_api PUBLIC include)
target_link_libraries(tileq_api PUBLIC tileq_backends)
set_source_files_properties(boundary.cpp PROPERTIES COMPILE_DEFINITIONS TILEQ_VERSION="${PROJECT_VERSION}")

add_library(tileq SHARED)
target_link_libraries(tileq PRIVATE tileq_api)
target_link_options(tileq PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(tileq PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# The archive holds one object, in which all but the C API is local. So nothing in it can clash with
# the host's symbols, and the CUDA runtime comes along.
set(archives tileq_backends tileq_ggml tileq_quants tileq_base)
if(TILEQ_HAS_CUDA)
  list(APPEND archives CUDA::cudart_static)
endif()
list(TRANSFORM archives REPLACE "(.+)" "$<TARGET_FILE:\\1>")
add_custom_command(OUTPUT tileq.o
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o tileq.o $<TARGET_OBJECTS:tileq_api> ${archives}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=tileq_* tileq.o
  DEPENDS tileq_api $<TARGET_OBJECTS:tileq_api> ${archives}
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(tileq_static STATIC ${CMAKE_CURRENT_BINARY_DIR}/tileq.o)
set(static_needs stdc++ m ${OpenMP_CXX_LIB_NAMES} ${CMAKE_DL_LIBS} rt)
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
  target_link_options(tileq-models PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  target_include_directories(tileq-models INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  add_library(tileq::models ALIAS tileq-models)
  set_target_properties(tileq-models PROPERTIES EXPORT_NAME models
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endif()

if(TILEQ_INSTALL)
  include(install.cmake)
endif()
