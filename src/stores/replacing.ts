// A store without `replace` can only delete a log and write it again. Meanwhile a spare log holds the new record, and a
// reader that finds only the spare one finishes the job, so a crash loses nothing.
import { digest } from "../core/digest";
import type { Store, StoredRecord, StoreKey } from "./store";

/** For a store without `replace`, the caller must have ruled out other writers, as by just having appended. */
export async function replaceLog(
  store: Store,
  key: StoreKey,
  previous: string,
  record: StoredRecord,
): Promise<boolean> {
  if (store.replace) return store.replace(key, previous, record);
  const spare = spareOf(key);
  await store.delete(spare);
  await store.append(spare, null, record);
  await store.delete(key);
  return store.append(key, null, record);
}

/** Ends a `replaceLog`. Returns whether there was a spare log. */
export async function deleteSpare(store: Store, key: StoreKey): Promise<boolean> {
  return !store.replace && store.delete(spareOf(key));
}

export async function readLog(store: Store, key: StoreKey): Promise<StoredRecord[]> {
  const records = await store.read(key);
  if (records.length > 0 || store.replace) return records;
  const [record] = await store.read(spareOf(key));
  if (record) {
    await store.append(key, null, record);
    await deleteSpare(store, key);
  }
  return store.read(key);
}

export async function deleteLog(store: Store, key: StoreKey): Promise<boolean> {
  const hadSpare = await deleteSpare(store, key);
  return (await store.delete(key)) || hadSpare;
}

/** Its id looks like a UUID, in case the store's column insists on one. */
function spareOf({ owner, id }: StoreKey): StoreKey {
  return { owner, id: digest("spare of ", id).replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-") };
}
