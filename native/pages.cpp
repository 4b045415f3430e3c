#include "pages.h"

#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace kvchat::pages {

#ifdef _WIN32

char* reserve(size_t size) {
  return static_cast<char*>(VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

void unreserve(char* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }

void reset(char* start, size_t size) {
  VirtualFree(start, size, MEM_DECOMMIT);
  if (!VirtualAlloc(start, size, MEM_COMMIT, PAGE_READWRITE)) throw std::bad_alloc();
}

#else

static char* map(char* start, size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE | (start ? MAP_FIXED : 0);
  void* const mapped = mmap(start, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
#ifdef MADV_NOHUGEPAGE
  madvise(mapped, size, MADV_NOHUGEPAGE);
#endif
  return static_cast<char*>(mapped);
}

char* reserve(size_t size) { return map(nullptr, size); }

void unreserve(char* start, size_t size) { munmap(start, size); }

void reset(char* start, size_t size) {
  if (!map(start, size)) throw std::bad_alloc();
}

#endif

void trimHeap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void preferHuge([[maybe_unused]] char* start, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
}

}  // namespace kvchat::pages
