cmake_minimum_required(VERSION 3.19)
# Without this, a binary needs the macOS that built it. ggml's back ends need 13.3.
set(CMAKE_OSX_DEPLOYMENT_TARGET 13.3 CACHE STRING "")
project(kvchat C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(KVCHAT_PORTABLE "Build every CPU variant, to be chosen at run time, instead of one for this machine" OFF)
option(BUILD_SHARED_LIBS "" OFF)
option(LLAMA_BUILD_COMMON "" ON)
set(LLAMA_BUILD_MTMD ON CACHE BOOL "" FORCE)
option(LLAMA_ALL_WARNINGS "" OFF)
option(LLAMA_OPENSSL "" OFF)
option(LLAMA_SUBPROCESS "" OFF)
option(GGML_OPENMP "Contexts own a ggml thread pool instead" OFF)
option(GGML_CUDA_NCCL "The back end would load only where NCCL is installed" OFF)

if(MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:/utf-8;/bigobj>")
endif()
# AssertionTrap throws through ggml's C functions.
if(MSVC)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:/EHc->)
else()
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-fexceptions>)
endif()

if(KVCHAT_PORTABLE)
  include(cmake/portable.cmake)
endif()

set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_subdirectory(vendor/llama.cpp EXCLUDE_FROM_ALL)
include(cmake/xgrammar.cmake)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
add_library(kvchat SHARED ${sources} ${CMAKE_JS_SRC})
set_target_properties(kvchat PROPERTIES PREFIX "" SUFFIX ".node")
target_include_directories(kvchat SYSTEM PRIVATE ${CMAKE_JS_INC} vendor/llama.cpp/src vendor/llama.cpp/ggml/src)
target_compile_definitions(kvchat PRIVATE NAPI_CPP_EXCEPTIONS NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS NOMINMAX)
target_link_libraries(kvchat PRIVATE llama llama-common mtmd vendor::stb xgrammar ${CMAKE_JS_LIB})

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Node unloads an addon when the last worker that used it ends, while ggml's handlers stay installed.
  target_link_options(kvchat PRIVATE "LINKER:-z,nodelete")
  # Another addon in the process may bring another llama.cpp. Zig's linker lacks this option.
  include(CheckLinkerFlag)
  check_linker_flag(CXX "LINKER:--exclude-libs,ALL" KVCHAT_CAN_HIDE_LIBRARIES)
  if(KVCHAT_CAN_HIDE_LIBRARIES)
    target_link_options(kvchat PRIVATE "LINKER:--exclude-libs,ALL")
  endif()
elseif(APPLE)
  target_link_options(kvchat PRIVATE "SHELL:-undefined dynamic_lookup")
endif()

if(MSVC AND CMAKE_JS_NODELIB_DEF AND CMAKE_JS_NODELIB_TARGET)
  execute_process(COMMAND ${CMAKE_AR} /def:${CMAKE_JS_NODELIB_DEF} /out:${CMAKE_JS_NODELIB_TARGET}
                          ${CMAKE_STATIC_LINKER_FLAGS})
endif()
