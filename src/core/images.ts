import { invalid } from "./checks";
import { digest } from "./digest";
import { KvchatError } from "./errors";
import { type ImageHeader, jpegHeader } from "./jpeg-header";

export interface ImagePart {
  readonly type: "image";
  /** A data URL. */
  readonly data: string;
}

export interface ImageFacts {
  /** A hash of the file. */
  readonly id: string;
  /** As it is meant to be seen, after the turn that its EXIF orientation asks for. */
  readonly width: number;
  readonly height: number;
  readonly orientation: number;
}

const MAX_BYTES = 24 * 2 ** 20;
const MAX_PIXELS = 2 ** 26;
/** Models scale the short side down with the long one, until nothing is left of it. */
const MAX_ASPECT = 200;
const MEDIA_TYPES: Record<string, string> = { jpg: "image/jpeg", png: "image/png", gif: "image/gif", bmp: "image/bmp" };
const DATA_URL = /^data:([^,;]{0,100})[^,]{0,100};base64,/i;
const known = new WeakMap<object, ImageFacts>();

/** Checks an image by its header alone. */
export function readImage(part: { readonly data: Uint8Array | string }, name: string): ImagePart {
  if (known.has(part)) return part as ImagePart;
  const bytes = bytesOf(part.data, name);
  const { type = "", width, height, orientation: given = 1 } = headerOf(bytes, name);
  if (!MEDIA_TYPES[type])
    throw new KvchatError(
      "UNSUPPORTED",
      `${name} is in the format ${type.toUpperCase()}. Send a JPEG, PNG, GIF or BMP.`,
    );
  if (!(width * height <= MAX_PIXELS && width / height <= MAX_ASPECT && height / width <= MAX_ASPECT))
    throw invalid(`at most ${MAX_PIXELS} pixels, and sides within ${MAX_ASPECT} to 1,`, name, `${width}x${height}`);
  const orientation = given >= 1 && given <= 8 ? given : 1;
  const image = Object.freeze({ type: "image", data: `data:${MEDIA_TYPES[type]};base64,${bytes.toString("base64")}` });
  known.set(image, {
    id: digest(bytes),
    orientation,
    ...(orientation > 4 ? { width: height, height: width } : { width, height }),
  });
  return image;
}

export function factsOf(image: ImagePart): ImageFacts {
  const facts = known.get(image) ?? (known.get(readImage(image, "an image")) as ImageFacts);
  known.set(image, facts);
  return facts;
}

/** The contents of a file that is given as bytes or a data URL. */
export function bytesOf(data: Uint8Array | string, name: string): Buffer {
  const header = typeof data === "string" ? DATA_URL.exec(data)?.[0] : undefined;
  if (!(data instanceof Uint8Array) && header === undefined)
    throw invalid("bytes or a base64 data URL (no address is fetched, and no path read)", name, data);
  const length =
    typeof data === "string" ? Math.floor(((data.length - (header?.length ?? 0)) * 3) / 4) - 2 : data.length;
  if (length > MAX_BYTES) throw invalid(`at most ${MAX_BYTES} bytes`, name, length);
  if (typeof data === "string") return Buffer.from(data.slice(header?.length), "base64");
  return Buffer.from(data.buffer, data.byteOffset, data.length);
}

export function mediaTypeOf(data: unknown): string | undefined {
  return typeof data === "string" ? DATA_URL.exec(data)?.[1] : undefined;
}

function headerOf(bytes: Buffer, name: string): ImageHeader {
  const { imageSize }: typeof import("image-size") = require("image-size");
  try {
    return bytes[0] === 0xff && bytes[1] === 0xd8 ? jpegHeader(bytes) : imageSize(bytes);
  } catch (cause) {
    throw new KvchatError("INVALID_ARGUMENT", `${name} is damaged, or is not an image`, { cause });
  }
}
