// A blob store can only list a folder, so small blobs link each conversation's folder to whatever may erase it: the
// conversations that it was forked from, its owner, and expiry. They also say who still uses a shared head.
import { sweepTime } from "../../core/alarm";
import type { Claim } from "../../core/claims";
import { digest } from "../../core/digest";
import type { BlobInfo, BlobStore } from "./blob-store";
import { deleteBlobs, isNote, type Portion } from "./names";

/** What a portion's `links` blob holds: its keys in the groups that it belongs to. */
type Links = { head?: { folder: string; member: string }; members: string[] };
type Member = Portion & { key: string; ttlMs: number; modifiedAt: number };

const NO_MODEL = "0".repeat(16);
const MEMBER = /^\w{32}\/0{16}-0-(\d+)-member-([0-9a-f]{32})((?:-t[0-9a-f]{16})?)$/;
const EXPIRING = "expiring";
/** One member keeps a head. A few more are listed, since some may be half written. */
const ENOUGH_MEMBERS = 16;
/** Longer than any write takes between its links and its first blob. */
const LINKING_MS = 60_000;

/** A portion's `links` blob, or a member of a group. */
export function isLink({ key }: BlobInfo): boolean {
  return key.includes(`/${NO_MODEL}-`);
}

export function isMember({ key }: BlobInfo): boolean {
  return key.includes("-member-");
}

/** Joins a portion to its groups, before any of its text is written. `listed` has its folder's blobs. Returns the bytes written. */
export async function link(
  store: BlobStore,
  portion: Portion,
  { claim, headFolder, listed }: { claim: Claim | undefined; headFolder?: string; listed: readonly BlobInfo[] },
  signal: AbortSignal,
): Promise<number> {
  const memberOf = (group: string, ttlMs = 0): string =>
    `${membersFolder(group)}/${NO_MODEL}-0-${ttlMs}-member-${portion.folder}${portion.tag}`;
  const members = (claim?.holders ?? [])
    .filter((holder) => holder !== portion.folder)
    .map((holder) => memberOf(holder));
  if (claim?.ttlMs !== undefined) members.push(memberOf(EXPIRING, claim.ttlMs));
  const head = headFolder === undefined ? undefined : { folder: headFolder, member: memberOf(headFolder) };
  const keys = head ? [...members, head.member] : members;
  // A note is written without a head. The blob that its segments wrote has the same prefix, and serves it too.
  const prefix = `${portion.folder}/${NO_MODEL}-0-0-links${portion.tag}-${digest(...members)}`;
  const key = head ? `${prefix}-${head.folder}` : prefix;
  if (keys.length === 0 || listed.some((blob) => blob.key.startsWith(key) && !blob.key.endsWith(".incomplete")))
    return 0;
  await Promise.all(keys.map((member) => store.put(member, [], signal)));
  const bytes = Buffer.from(JSON.stringify({ head, members } satisfies Links));
  await store.put(key, [bytes], signal);
  return bytes.length;
}

/** Deletes a conversation's own folder, and the portions of all that are linked to it or to an owner. */
export async function eraseHolder(store: BlobStore, holder: string, signal: AbortSignal): Promise<void> {
  await deletePortion(store, { folder: holder, tag: "" }, signal);
  for (const member of await membersOf(store, holder, signal)) await deletePortion(store, member, signal, member.key);
}

/** Deletes the portions that have not been written to within their time. Returns when the next is due. */
export async function expirePortions(store: BlobStore, signal: AbortSignal): Promise<number> {
  let next = Infinity;
  for (const member of await membersOf(store, EXPIRING, signal)) {
    const hasExpired = (usedAt: number): boolean => usedAt + member.ttlMs <= Date.now();
    const written = hasExpired(member.modifiedAt) ? await store.list(member.folder, signal) : [];
    const own = written.filter(({ key }) => key.includes(member.tag));
    const usedAt = own.reduce((latest, { modifiedAt }) => Math.max(latest, modifiedAt), member.modifiedAt);
    if (hasExpired(usedAt)) await deletePortion(store, member, signal, member.key);
    else next = Math.min(next, sweepTime(usedAt, member.ttlMs));
  }
  return next;
}

/**
 * Deletes a portion, and any head that it was the last to use. The links go last, so that a retry finds what is left.
 * Notes are read by name and so have no tag; they go with any portion of their folder.
 */
export async function deletePortion(
  store: BlobStore,
  { folder, tag }: Portion,
  signal: AbortSignal,
  foundBy?: string,
): Promise<void> {
  const blobs = (await store.list(folder, signal)).filter((blob) => blob.key.includes(tag) || isNote(blob));
  await deleteBlobs(
    store,
    blobs.filter((blob) => !isLink(blob)),
    signal,
  );
  await unlink(store, blobs.filter(isLink), signal, foundBy);
}

/** Of a shared folder's `links`, deletes those whose portions have none of the `remaining` blobs. */
export async function unlinkEmpty(
  store: BlobStore,
  links: readonly BlobInfo[],
  remaining: readonly string[],
  signal: AbortSignal,
): Promise<void> {
  const tagOf = (key: string): string | undefined => /-t[0-9a-f]{16}/.exec(key)?.[0];
  const inUse = new Set([undefined, ...remaining.map(tagOf)]);
  const isEmpty = ({ key, modifiedAt }: BlobInfo): boolean =>
    !inUse.has(tagOf(key)) && modifiedAt < Date.now() - LINKING_MS;
  await unlink(store, links.filter(isEmpty), signal);
}

async function unlink(
  store: BlobStore,
  links: readonly BlobInfo[],
  signal: AbortSignal,
  foundBy?: string,
): Promise<void> {
  const memberships = foundBy ? [{ key: foundBy }] : [];
  for (const { key } of links) {
    const { head, members } = await readLinks(store, key, signal);
    for (const member of members) if (member !== foundBy) memberships.push({ key: member });
    if (head === undefined) continue;
    await deleteBlobs(store, [{ key: head.member }], signal);
    const others = await membersOf(store, head.folder, signal, ENOUGH_MEMBERS);
    if (others.length === 0) await deleteBlobs(store, await store.list(head.folder, signal), signal);
  }
  await deleteBlobs(store, links, signal);
  await deleteBlobs(store, memberships, signal);
}

/** One that is half written, or that another process has just deleted, links nothing. */
async function readLinks(store: BlobStore, key: string, signal: AbortSignal): Promise<Links> {
  const bytes = await store.get(key, signal).catch(async (error) => {
    if ((await store.list(key.slice(0, key.indexOf("/")), signal)).some((blob) => blob.key === key)) throw error;
  });
  try {
    return { members: [], ...JSON.parse(new TextDecoder().decode(bytes ?? undefined)) };
  } catch {
    return { members: [] };
  }
}

async function membersOf(store: BlobStore, group: string, signal: AbortSignal, enough?: number): Promise<Member[]> {
  return (await store.list(membersFolder(group), signal, enough)).flatMap(({ key, modifiedAt }) => {
    const [, ttlMs, folder, tag = ""] = MEMBER.exec(key) ?? [];
    return folder === undefined ? [] : { key, folder, tag, ttlMs: Number(ttlMs), modifiedAt };
  });
}

function membersFolder(group: string): string {
  return digest("members of ", group);
}
