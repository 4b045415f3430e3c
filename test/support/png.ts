import { crc32, deflateSync } from "node:zlib";

type Colour = readonly number[];

/** `colourAt` gives red, green, blue and perhaps opacity. */
export function png(width: number, height: number, colourAt: (x: number, y: number) => Colour): Buffer {
  const chunk = (name: string, data: Buffer): Buffer => {
    const framed = Buffer.concat([Buffer.alloc(4), Buffer.from(name), data, Buffer.alloc(4)]);
    framed.writeUInt32BE(data.length);
    framed.writeUInt32BE(crc32(framed.subarray(4, -4)), framed.length - 4);
    return framed;
  };
  const header = Buffer.from([0, 0, 0, 0, 0, 0, 0, 0, 8, 6, 0, 0, 0]);
  header.writeUInt32BE(width);
  header.writeUInt32BE(height, 4);
  const rows = Buffer.alloc(height * (1 + 4 * width), 255);
  for (let y = 0; y < height; y++) {
    rows[y * (1 + 4 * width)] = 0;
    for (let x = 0; x < width; x++) rows.set(colourAt(x, y), y * (1 + 4 * width) + 1 + 4 * x);
  }
  const chunks = [chunk("IHDR", header), chunk("IDAT", deflateSync(rows)), chunk("IEND", Buffer.alloc(0))];
  return Buffer.concat([Buffer.from("89504e470d0a1a0a", "hex"), ...chunks]);
}
