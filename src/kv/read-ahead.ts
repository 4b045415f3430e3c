import type { Allocate, Piece } from "../core/saved-kv";

/**
 * Two pieces are always under way, and more as far as this many bytes go. More threads than that reading files would only
 * take the cores from the event loop, whereas a remote store is slow for each request.
 */
export const AHEAD_BYTES = { local: 2 ** 23, remote: 2 ** 26 };
const MOST_AHEAD = 16;
/** A buffer is this much larger than first asked for, so that it suits the next piece too. */
const SLACK = 1.02;

/** Fresh memory is slow to touch, so buffers serve again until the garbage collector takes them. */
let spare = new WeakRef<Uint8Array[]>([]);

export const allocateFresh: Allocate = (bytes) => Buffer.allocUnsafeSlow(bytes);

/**
 * Yields what each piece reads, in order, while the next few are being read. What a piece put in room from `allocate` is
 * overwritten once the loop moves on.
 */
export async function* readAhead<T>(
  pieces: readonly Piece<T>[],
  aheadBytes: number = AHEAD_BYTES.local,
): AsyncGenerator<T> {
  const free = spare.deref() ?? [];
  spare = new WeakRef(free);
  const reading: { bytes: number; buffers: Uint8Array[]; result: Promise<T> }[] = [];
  const hasRoomFor = ({ bytes }: Piece<T>): boolean =>
    reading.length < 2 ||
    (reading.length < MOST_AHEAD && reading.reduce((sum, each) => sum + each.bytes, bytes) <= aheadBytes);
  const useOldest = async function* (): AsyncGenerator<T> {
    for (const { result, buffers } of reading.splice(0, 1)) {
      yield await result;
      free.push(...buffers);
    }
  };
  for (const piece of pieces) {
    while (!hasRoomFor(piece)) yield* useOldest();
    const buffers: Uint8Array[] = [];
    const result = piece.read((bytes) => {
      const buffer = takeBuffer(free, bytes);
      buffers.push(buffer);
      return buffer.subarray(0, bytes);
    });
    // The loop may end before it comes to this piece.
    result.catch(() => {});
    reading.push({ bytes: piece.bytes, buffers, result });
  }
  while (reading.length > 0) yield* useOldest();
}

/** A new buffer takes the place of one that was too small, so there are never more than were in use at once. */
function takeBuffer(free: Uint8Array[], bytes: number): Uint8Array {
  const index = free.findIndex(({ length }) => length >= bytes);
  const [buffer] = free.splice(index, 1);
  return index >= 0 && buffer ? buffer : allocateFresh(Math.ceil(bytes * SLACK));
}
