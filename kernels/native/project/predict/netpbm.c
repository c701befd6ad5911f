#include "netpbm.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { kMaxHeaderNumber = 1 << 24 };

/* Returns 0 unless the next token is a number from 1 to kMaxHeaderNumber. */
static size_t read_header_number(char** cursor) {
  while (isspace((unsigned char)**cursor) || **cursor == '#')
    *cursor += **cursor == '#' ? strcspn(*cursor, "\r\n") : 1;
  if (!isdigit((unsigned char)**cursor)) return 0;
  const unsigned long number = strtoul(*cursor, cursor, 10);
  return number <= kMaxHeaderNumber ? number : 0;
}

const char* decode_netpbm(char* data, size_t size, bcsdk_image* image) {
  char* cursor = data + 2;
  const size_t channel_count = data[1] == '6' ? 3 : 1;
  const size_t width = read_header_number(&cursor);
  const size_t height = read_header_number(&cursor);
  const size_t max_value = read_header_number(&cursor);
  if (!width || !height || !max_value || max_value > 65535 || !isspace((unsigned char)*cursor))
    return "the PGM or PPM header is invalid";
  const uint8_t* samples = (uint8_t*)cursor + 1;
  const size_t sample_bytes = max_value > 255 ? 2 : 1, count = width * height * channel_count;
  if (count * sample_bytes > size - (size_t)(cursor + 1 - data))
    return "the PGM or PPM file is truncated";
  *image = (bcsdk_image){samples, width, height, channel_count, sample_bytes, 0};
  if (max_value == 255) return NULL;

  /* Scales to the full range, in native byte order, at the aligned start of the buffer. */
  const size_t white = sample_bytes == 1 ? 255 : 65535;
  for (size_t i = 0; i < count; ++i) {
    const size_t value = sample_bytes == 1 ? samples[i] : samples[2 * i] << 8 | samples[2 * i + 1];
    if (value > max_value) return "a sample is above the maximum in the PGM or PPM header";
    const size_t scaled = (value * white + max_value / 2) / max_value;
    if (sample_bytes == 1) {
      ((uint8_t*)data)[i] = (uint8_t)scaled;
    } else {
      ((uint16_t*)data)[i] = (uint16_t)scaled;
    }
  }
  image->pixels = data;
  return NULL;
}
