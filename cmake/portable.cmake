# ggml as shared libraries, flat and unversioned beside the addon, with a backend for each kind of CPU.
# llama.cpp itself stays static.
set(GGML_NATIVE OFF CACHE BOOL "" FORCE)
set(GGML_BACKEND_DL ON CACHE BOOL "" FORCE)
option(GGML_CPU_ALL_VARIANTS "" ON)
option(GGML_LLAMAFILE "" ON)
option(GGML_CUDA_GRAPHS "" ON)
option(GGML_ALL_WARNINGS "" OFF)

if(MSVC)
  # cmake-js asks for a C runtime in each file. ggml passes a FILE* to the addon, so they must share one.
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreadedDLL)
  set(CMAKE_INSTALL_SYSTEM_RUNTIME_LIBS_SKIP ON)
  include(InstallRequiredSystemLibraries)
  file(COPY ${CMAKE_INSTALL_SYSTEM_RUNTIME_LIBS} DESTINATION "${CMAKE_BINARY_DIR}/Release")
elseif(APPLE)
  add_link_options("LINKER:-x" "LINKER:-dead_strip")
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffunction-sections;-fdata-sections>")
  add_link_options(-s "LINKER:--gc-sections")
endif()

set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
# A build for this machine finds a toolkit's libraries where the linker did.
option(CMAKE_INSTALL_RPATH_USE_LINK_PATH "" OFF)
# A generator expression keeps Visual Studio from adding a folder of its own.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/$<CONFIG>")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/$<CONFIG>")

set(BUILD_SHARED_LIBS ON)
add_subdirectory(vendor/llama.cpp/ggml)
set(BUILD_SHARED_LIBS OFF)

if(GGML_CUDA AND CMAKE_INSTALL_RPATH_USE_LINK_PATH)
  # CMake leaves the toolkit's own folder out, as if the system knew it.
  find_package(CUDAToolkit REQUIRED)
  set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
endif()

foreach(library ggml ggml-base)
  # Names of our own, since another addon in the process may bring another version of ggml.
  set_target_properties(${library} PROPERTIES OUTPUT_NAME kvchat-${library})
  set_property(TARGET ${library} PROPERTY VERSION)
  set_property(TARGET ${library} PROPERTY SOVERSION)
endforeach()
