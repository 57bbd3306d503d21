cmake_minimum_required(VERSION 3.16)
# The one version number: the binary, the man page and every package take it from here.
project(gpulaunch VERSION 0.2.0 LANGUAGES C)

option(BUILD_TESTING "Build the tests, which need Check and NVIDIA's headers" OFF)
option(GPULAUNCH_WERROR "Make compiler warnings errors" OFF)
option(GPULAUNCH_STATIC "Prefer the static forms of our libraries, for a binary to copy around" OFF)
option(GPULAUNCH_PINNED "Build our libraries from pinned sources, even if the system has them" OFF)
option(GPULAUNCH_SANITIZE "Build with ASan and UBSan" OFF)
option(GPULAUNCH_FUZZ "Build the libFuzzer targets, which need clang" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON) # for libraries from conda

find_package(Threads REQUIRED)
include(scripts/dependencies.cmake) # before our warnings, which are not for others' code

add_compile_definitions(_GNU_SOURCE GPULAUNCH_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wformat=2 -Wundef -Wvla -Wwrite-strings
  "$<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes;-Wmissing-prototypes>")
if(GPULAUNCH_WERROR)
  add_compile_options(-Werror)
endif()
if(GPULAUNCH_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
  if(CMAKE_C_COMPILER_ID STREQUAL GNU) # this saves a third of the time to start a process
    add_link_options(-static-libasan -static-libubsan -no-pie)
  endif()
endif()

if(GPULAUNCH_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# Each top folder is a static library. Its Python files become strings: NAME.py is NAME_py.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.c)
  file(GLOB_RECURSE scripts CONFIGURE_DEPENDS ${name}/*.py)
  list(FILTER sources EXCLUDE REGEX "/cmd/main\\.c$")
  foreach(script IN LISTS scripts)
    get_filename_component(stem ${script} NAME_WE)
    add_custom_command(OUTPUT ${stem}_py.c DEPENDS ${script} scripts/embed.cmake VERBATIM
      COMMAND ${CMAKE_COMMAND} -DINPUT=${script} -DOUTPUT=${stem}_py.c -DNAME=${stem}_py
        -P ${PROJECT_SOURCE_DIR}/scripts/embed.cmake)
    list(APPEND sources ${stem}_py.c)
  endforeach()
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

add_layer(base dep::jansson dep::uv Threads::Threads m ${CMAKE_DL_LIBS})
add_layer(health base)
# The table of the hook's files. They are written in this order, so sitecustomize.py comes last.
file(GLOB hook_files CONFIGURE_DEPENDS health/ranks/python/*.py)
foreach(script IN LISTS hook_files)
  get_filename_component(stem ${script} NAME_WE)
  string(APPEND hook_names "extern const char ${stem}_py[];\n")
  string(APPEND hook_rows "{\"${stem}.py\", ${stem}_py}, ")
endforeach()
file(GENERATE OUTPUT hook_files.c
  CONTENT "${hook_names}const char *const hook_files[][2] = {${hook_rows}{0}};\n")
target_sources(health PRIVATE ${PROJECT_BINARY_DIR}/hook_files.c)
add_layer(rendezvous base dep::nettle)
add_layer(launcher health rendezvous)

add_executable(gpulaunch launcher/cmd/main.c)
target_link_libraries(gpulaunch PRIVATE launcher)
# Otherwise every child that we fork looks up the same functions again.
target_link_options(gpulaunch PRIVATE LINKER:-z,now)

include(packaging/install.cmake)
if(NOT SKBUILD AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(samples)
endif()
if(GPULAUNCH_FUZZ OR BUILD_TESTING)
  add_subdirectory(tests/fuzz)
endif()
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
