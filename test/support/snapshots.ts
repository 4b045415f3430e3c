import { allocateFresh } from "../../src/kv/read-ahead";
import { withSnapshot } from "../../src/kv/snapshot-file";

/** A snapshot with each part's `data` in memory. It can be written again after changes to that. */
export function readSnapshot(path) {
  const load = async (part) => {
    const data = await part.read(allocateFresh);
    return { ...part, data, read: async () => data };
  };
  return withSnapshot(path, async ({ conversation, kv }) => {
    const [segments, checkpoints] = await Promise.all(
      [kv.segments, kv.checkpoints].map((parts) => Promise.all(parts.map(load))),
    );
    return { conversation, kv: { ...kv, segments, checkpoints } };
  });
}
