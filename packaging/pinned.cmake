# add_pinned_library(NAME) builds a static libuv, Jansson or Nettle from its pinned source, as the
# target dep::NAME. It needs nothing but the compiler.
#
# The build calls it for a library whose header the system lacks (libuv1-dev, libjansson-dev and
# nettle-dev in Debian). These settings change that, and pip takes them in CMAKE_ARGS:
#
#     -DCMAKE_PREFIX_PATH=$CONDA_PREFIX    finds conda's libraries
#     -DGPULAUNCH_STATIC=ON                prefers the system's static libraries; pip sets it
#     -DGPULAUNCH_PINNED=ON                uses the pinned sources, whatever the system has
#
# To build offline, put the archives in a folder, and name it in the variable GPULAUNCH_SOURCES.
# Those of Debian 13's `apt-get source --download-only libuv1 jansson nettle` are accepted too.
# packaging/release looks for them in build/deps/sources.
include(${CMAKE_CURRENT_LIST_DIR}/download.cmake)

macro(add_pinned_uv)
  # The second checksum is of Debian's archive: the same files, under another top folder.
  unpack_pinned(source https://github.com/libuv/libuv/archive/refs/tags/v1.50.0.tar.gz
    b1ec56444ee3f1e10c8bd3eed16ba47016ed0b94fe42137435aaf2e0bd574579
    ec9de6ecf2a780fd2afb3b007947d2cd57c3bb17f3b9e721a66774980d35cd4d)
  set(LIBUV_BUILD_SHARED OFF)
  add_subdirectory(${source} pinned/uv EXCLUDE_FROM_ALL)
  set(target uv_a)
  set(headers ${source}/include)
endmacro()

macro(add_pinned_jansson)
  unpack_pinned(source https://github.com/akheron/jansson/archive/v2.14.tar.gz
    c739578bf6b764aa0752db9a2fdadcfe921c78f1228c7ec0bb47fa804c55d17b)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5) # it asks for 3.1, which CMake 4 refuses
  set(JANSSON_BUILD_DOCS OFF)
  set(JANSSON_EXAMPLES OFF)
  set(JANSSON_WITHOUT_TESTS ON)
  add_subdirectory(${source} pinned/jansson EXCLUDE_FROM_ALL)
  set(target jansson)
  set(headers ${CMAKE_BINARY_DIR}/pinned/jansson/include)
endmacro()

# Nettle's own build needs make and m4. Its hashes are plain C, which needs no configuring.
# Only the files of HMAC-SHA256 are compiled, so code that uses more must add them to `parts`.
macro(add_pinned_nettle)
  set(MAJOR_VERSION 3)
  set(MINOR_VERSION 10)
  set(NETTLE_USE_MINI_GMP 0)
  unpack_pinned(source https://ftp.gnu.org/gnu/nettle/nettle-${MAJOR_VERSION}.${MINOR_VERSION}.1.tar.gz
    b0fcdd7fc0cdea6e80dcf1dd85ba794af0d5b4a57e26397eee3bc193272d9132)
  # For packaging/release: the LGPL asks that it goes with the binaries.
  configure_file(${source_archive} nettle-${MAJOR_VERSION}.${MINOR_VERSION}.1.tar.gz COPYONLY)
  set(parts hmac hmac-sha256 memeql-sec memxor sha256 sha256-compress-n sha256-meta write-be32)
  list(TRANSFORM parts REPLACE "(.+)" "${source}/\\1.c")
  add_library(nettle STATIC ${parts})
  set(target nettle)
  set(headers ${CMAKE_BINARY_DIR}/pinned/nettle)
  file(GLOB files ${source}/*.h)
  file(COPY ${files} DESTINATION ${headers}/nettle)
  configure_file(${source}/version.h.in ${headers}/nettle/version.h @ONLY)
endmacro()

function(add_pinned_library name)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # our variables override their options
  set(BUILD_TESTING OFF)
  if(name STREQUAL uv)
    add_pinned_uv()
  elseif(name STREQUAL jansson)
    add_pinned_jansson()
  else()
    add_pinned_nettle()
  endif()
  add_library(dep::${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(dep::${name} INTERFACE ${target} m)
  target_include_directories(dep::${name} INTERFACE ${headers})
endfunction()
