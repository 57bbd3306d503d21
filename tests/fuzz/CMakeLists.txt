file(GLOB targets CONFIGURE_DEPENDS *.c)
add_executable(fuzz ${targets})
target_link_libraries(fuzz PRIVATE launcher)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
