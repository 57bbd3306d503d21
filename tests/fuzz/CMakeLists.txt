file(GLOB targets CONFIGURE_DEPENDS *.c)
add_executable(fuzz ${targets})
target_link_libraries(fuzz PRIVATE launcher)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
if(NOT GPULAUNCH_FUZZ)
  set_target_properties(fuzz PROPERTIES EXCLUDE_FROM_ALL ON) # here only for clang-tidy
endif()
