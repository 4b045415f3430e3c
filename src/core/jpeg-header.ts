// Cameras pad between segments and put EXIF's directory anywhere, which the library for other formats gets wrong.

export type ImageHeader = { type?: string; width: number; height: number; orientation?: number };

const [EXIF, ORIENTATION] = [0xe1, 0x0112];
/** In the range of the markers that begin a frame, but tables. */
const NOT_FRAMES = [0xc4, 0xc8, 0xcc];
/** Far more segments and padding than any real file has before its frame. */
const MAX_STEPS = 2 ** 16;

/** Throws if the file is damaged. */
export function jpegHeader(file: Buffer): ImageHeader {
  let orientation: number | undefined;
  for (let [at, step] = [2, 0]; step < MAX_STEPS; step++) {
    const marker = file.readUInt8(at + 1);
    if (file[at] !== 0xff || marker === 0xff) {
      at++;
      continue;
    }
    const body = file.subarray(at + 4, at + 2 + file.readUInt16BE(at + 2));
    if (marker >> 4 === 0xc && !NOT_FRAMES.includes(marker))
      return { type: "jpg", height: body.readUInt16BE(1), width: body.readUInt16BE(3), orientation };
    if (marker === EXIF && body.toString("latin1", 0, 6) === "Exif\0\0")
      orientation ??= orientationIn(body.subarray(6));
    at += 4 + body.length;
  }
  throw new Error("It has no frame");
}

/** Viewers show a photo with broken EXIF as it is. */
function orientationIn(tiff: Buffer): number {
  const read = (at: number, bytes: number): number =>
    at + bytes > tiff.length ? 0 : tiff[tiff[0] === 0x49 ? "readUIntLE" : "readUIntBE"](at, bytes);
  const directory = read(4, 4);
  for (let index = 0; index < read(directory, 2); index++) {
    const entry = directory + 2 + 12 * index;
    if (read(entry, 2) === ORIENTATION) return read(entry + 8, 2);
  }
  return 1;
}
