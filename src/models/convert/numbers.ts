export const Q8_BLOCK = 32;
export const Q8_BLOCK_BYTES = 34;

const SMALLEST_NORMAL_HALF = 2 ** -14;
const HALF_STEP = 2 ** -24;

/** ggml's Q8_0: each 32 values become a half-precision scale and 32 signed bytes. */
export function quantizeQ8(values: Float32Array): Uint8Array {
  const out = new Uint8Array((values.length / Q8_BLOCK) * Q8_BLOCK_BYTES);
  for (let start = 0, at = 0; start < values.length; start += Q8_BLOCK) {
    let largest = 0;
    for (let i = 0; i < Q8_BLOCK; i++) largest = Math.max(largest, Math.abs(values[start + i]!));
    const scale = toHalf(largest / 127);
    const inverse = largest === 0 ? 0 : 127 / largest;
    out[at++] = scale;
    out[at++] = scale >> 8;
    // Truncating a positive number rounds without a branch.
    for (let i = 0; i < Q8_BLOCK; i++) out[at++] = ((values[start + i]! * inverse + 128.5) | 0) - 128;
  }
  return out;
}

const float = new Float32Array(1);
const floatBits = new Uint32Array(float.buffer);

/** For values from 0 to 65504. */
export function toHalf(value: number): number {
  if (value < SMALLEST_NORMAL_HALF) return Math.round(value / HALF_STEP);
  float[0] = value;
  return ((floatBits[0]! + 0x1000) >>> 13) - (112 << 10);
}

export function fromBfloats(bits: Uint16Array): Float32Array {
  const widened = new Uint32Array(bits.length);
  for (let i = 0; i < bits.length; i++) widened[i] = bits[i]! << 16;
  return new Float32Array(widened.buffer);
}

export function fromHalves(bits: Uint16Array): Float32Array {
  const widened = new Uint32Array(bits.length);
  for (let i = 0; i < bits.length; i++) widened[i] = ((bits[i]! & 0x8000) << 16) | ((bits[i]! & 0x7fff) << 13);
  const values = new Float32Array(widened.buffer);
  for (let i = 0; i < values.length; i++) values[i]! *= 2 ** 112;
  return values;
}
