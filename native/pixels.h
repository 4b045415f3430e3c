#pragma once

#include <vector>

#include "arguments.h"

namespace kvchat {

// An image's size once it has been turned as its EXIF orientation (1 to 8) says.
struct Upright {
  int width, height, orientation;
};

// A JPEG, PNG, GIF or BMP file as upright RGB, on white where it is transparent.
std::vector<uint8_t> decodePixels(Span<uint8_t> file, Upright upright);

}  // namespace kvchat
