# The contents of a wheel. They are installed only when this component is asked for.
set(only_on_request COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY tileq ../integrations/transformers/tileq DESTINATION . ${only_on_request}
        PATTERN __pycache__ EXCLUDE)
install(PROGRAMS $<TARGET_FILE:tileq-models> DESTINATION tileq RENAME libtileq.so ${only_on_request})
install(TARGETS tileq_command DESTINATION tileq/bin ${only_on_request})
install(FILES _tileq_command.py DESTINATION . ${only_on_request})
if(DEFINED SKBUILD_SCRIPTS_DIR)
  install(PROGRAMS command.sh DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME tileq ${only_on_request})
endif()
