import { invalid, readOptions } from "../core/checks";
import { type ConversationPage, type ListOptions, listOptions } from "./store";

/** A place in a listing. `tieBreak` orders the conversations that were written at the same time. */
export type Position = { updatedAt: number; tieBreak: string };
type Listed = Position & { id: string; title?: string };

export function readListOptions(options: ListOptions = {}): { owner?: string; limit: number; before: Position } {
  const { owner, limit, cursor } = readOptions(listOptions, options, "the list options");
  const text = cursor === undefined ? `${Number.MAX_SAFE_INTEGER} ` : Buffer.from(cursor, "base64url").toString();
  const [, time, tieBreak = ""] = /^(\d+) ([^\0]*)$/.exec(text) ?? [];
  if (!Number.isSafeInteger(Number(time))) throw invalid("the cursor of a page", "cursor", cursor);
  return { owner, limit, before: { updatedAt: Number(time), tieBreak } };
}

/** For stores that list in memory: the next `limit` + 1 items, newest first. */
export function nextItems<T extends Position>(items: T[], before: Position, limit: number): T[] {
  const newestFirst = (a: Position, b: Position): number =>
    b.updatedAt - a.updatedAt || Number(b.tieBreak > a.tieBreak) - Number(b.tieBreak < a.tieBreak);
  return items
    .filter((item) => newestFirst(before, item) < 0)
    .sort(newestFirst)
    .slice(0, limit + 1);
}

/** Takes up to `limit` + 1 items; the one more shows that there is another page. */
export function toPage(items: Listed[], limit: number): ConversationPage {
  const last = items.length > limit ? items[limit - 1] : undefined;
  return {
    conversations: items
      .slice(0, limit)
      .map(({ id, updatedAt, title }) => ({ id, updatedAt, ...(title && { title }) })),
    ...(last && { cursor: Buffer.from(`${last.updatedAt} ${last.tieBreak}`).toString("base64url") }),
  };
}

/** A row of a database's listing, whose id is `keyText` and breaks ties. Its title is JSON. */
export type ListedRow = { id: string; updated_at: number | string; title?: string | null };

export function listedRow({ id, updated_at, title }: ListedRow): Listed {
  return {
    id: JSON.parse(id),
    updatedAt: Number(updated_at),
    tieBreak: id,
    title: title ? JSON.parse(title) : undefined,
  };
}
