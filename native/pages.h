#pragma once

#include <cstddef>

namespace kvchat::pages {

// Every address and size below is a multiple of this, which every system's page size divides.
constexpr size_t kGrain = size_t{1} << 16;
constexpr size_t kHuge = size_t{1} << 21;

// Zeroed memory that takes no room until it is written to. Null if there is not that much.
char* reserve(size_t size);
void unreserve(char* start, size_t size);
// Gives the room back, and leaves the memory zeroed.
void reset(char* start, size_t size);
// Gives back the gaps in the C heap, where glibc keeps the memory of freed buffers.
void trimHeap();
// Huge pages are quicker to fill and to read, but the first write to one takes all of its room.
void preferHuge(char* start, size_t size);

}  // namespace kvchat::pages
