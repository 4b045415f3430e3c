#include "pixels.h"

#include <stb/stb_image.h>

namespace kvchat {

std::vector<uint8_t> decodePixels(Span<uint8_t> file, Upright upright) {
  const int turn = upright.orientation;
  const bool swapsAxes = turn >= 5, flipsX = turn == 2 || turn == 3 || turn == 7 || turn == 8,
             flipsY = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  int width = 0, height = 0, channels = 0;
  // The limits were checked against the size that another parser read.
  const bool isAsStated = stbi_info_from_memory(file.data, file.size, &width, &height, &channels) &&
                          (swapsAxes ? height : width) == upright.width &&
                          (swapsAxes ? width : height) == upright.height;
  const std::unique_ptr<uint8_t, void (*)(void*)> rgba(
      isAsStated ? stbi_load_from_memory(file.data, file.size, &width, &height, &channels, 4) : nullptr,
      stbi_image_free);
  require(rgba != nullptr, "The image is damaged, or in a variant of its format that cannot be read");

  std::vector<uint8_t> rgb(size_t{3} * width * height);
  uint8_t* out = rgb.data();
  for (int row = 0; row < upright.height; ++row) {
    for (int column = 0; column < upright.width; ++column) {
      const size_t x = swapsAxes ? row : column, y = swapsAxes ? column : row;
      const uint8_t* pixel =
          rgba.get() + 4 * ((flipsY ? height - 1 - y : y) * width + (flipsX ? width - 1 - x : x));
      for (int channel = 0; channel < 3; ++channel)
        *out++ = 255 - ((255 - pixel[channel]) * pixel[3] + 127) / 255;
    }
  }
  return rgb;
}

}  // namespace kvchat
