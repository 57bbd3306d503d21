# The toolchain of the released packages: conda-forge's GCC against glibc 2.28, for the
# architecture $PORTABLE_ARCH, as scripts/setup.sh installs it under $PORTABLE_TOOLCHAIN.
set(arch $ENV{PORTABLE_ARCH})
set(triple ${arch}-conda-linux-gnu)
set(sysroot $ENV{PORTABLE_TOOLCHAIN}/${triple}/sysroot)
set(CMAKE_C_COMPILER $ENV{PORTABLE_TOOLCHAIN}/bin/${triple}-gcc)
set(CMAKE_CXX_COMPILER $ENV{PORTABLE_TOOLCHAIN}/bin/${triple}-g++)
set(GPULAUNCH_PINNED ON CACHE BOOL "") # the system's libraries need the system's glibc

if(NOT arch STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR ${arch})
  set(CMAKE_CROSSCOMPILING_EMULATOR qemu-${arch} -L ${sysroot})
endif()

string(REPLACE x86_64 amd64 CPACK_DEBIAN_PACKAGE_ARCHITECTURE ${arch})
string(REPLACE aarch64 arm64 CPACK_DEBIAN_PACKAGE_ARCHITECTURE ${CPACK_DEBIAN_PACKAGE_ARCHITECTURE})
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= 2.28)")
