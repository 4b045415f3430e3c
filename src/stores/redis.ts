import { expectFunction, invalid, is, type Options, optional, readOptions } from "../core/checks";
import { digest } from "../core/digest";
import { expiry } from "./expiry";
import { listedRow, readListOptions, toPage } from "./paging";
import { keyText, parseRecords, surviveDisconnects } from "./rows";
import type { StoredRecord } from "./store";
import { type Store, type StoreKey, type StoreOptions, storeOptions } from "./store";

/** A connected client, cluster or sentinel of the `redis` package. */
export type RedisClient =
  | { sendCommand(args: string[]): Promise<unknown> }
  | { masters: unknown; sendCommand(key: string, isReadonly: boolean, args: string[]): Promise<unknown> }
  | { getMasterNode: unknown; sendCommand(isReadonly: boolean, args: string[]): Promise<unknown> };

const redisOptions = {
  ...storeOptions,
  /** Default `"kvchat:"`. */
  keyPrefix: optional(is.string(), "kvchat:"),
};
export interface RedisStoreOptions extends StoreOptions, Options<typeof redisOptions> {}

const TIME_DIGITS = 16;

/**
 * An owner's index is a sorted set of "time id" members of equal score, so that it pages by both. A log's head names its
 * member. Redis may evict any one key, so only the log says whether a conversation exists.
 */
const PREAMBLE = `
  local log, head, index, id = KEYS[1], KEYS[2], KEYS[3], ARGV[1]
  local last = redis.call('LINDEX', log, -1)
  local version = last and string.match(last, '^%w*') or ''
  local function unlist()
    local member = redis.call('HGET', head, 'member')
    for _, each in ipairs(member and { member } or last and redis.call('ZRANGE', index, 0, -1) or {}) do
      if string.sub(each, ${TIME_DIGITS + 1}) == id then redis.call('ZREM', index, each) end
    end
  end`;

const IS_LATEST = `${PREAMBLE}
  return version == ARGV[2] and 1 or 0`;

const WRITE = `${PREAMBLE}
  local previous, next, row, now, oldest, ttl, replaces, title = unpack(ARGV, 2)
  if version ~= previous then return 0 end
  unlist()
  if replaces == 'true' then redis.call('DEL', log) end
  redis.call('RPUSH', log, row)
  redis.call('HSET', head, 'version', next, 'member', now .. id)
  if title ~= '' then
    redis.call('HSET', head, 'title', title)
  elseif replaces == 'true' or previous == '' then
    redis.call('HDEL', head, 'title')
  end
  redis.call('ZADD', index, 0, now .. id)
  redis.call('ZREMRANGEBYLEX', index, '-', '(' .. oldest)
  for _, key in ipairs(KEYS) do
    if ttl == '' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ttl) end
  end
  return 1`;

const TITLES = `
  local titles = {}
  for index, head in ipairs(KEYS) do titles[index] = redis.call('HGET', head, 'title') or '' end
  return titles`;

const DELETE = `${PREAMBLE}
  unlist()
  redis.call('DEL', head)
  return redis.call('DEL', log)`;

/** Conversations as Redis lists. They are as durable as the server's `appendfsync` setting. */
export function redisStore(client: RedisClient, options: RedisStoreOptions = {}): Store {
  const send = senderFor(client);
  const { ttlMs, keyPrefix: prefix } = readOptions(redisOptions, options, "redisStore's options");
  const oldest = expiry(ttlMs);
  const indexOf = (owner: string | undefined): string => `${prefix}{${digest(keyText(owner))}}`;
  const logOf = ({ owner, id }: StoreKey): string => `${indexOf(owner)}:${digest(keyText(id))}`;
  const sortable = (time: number): string => String(Math.max(0, time)).padStart(TIME_DIGITS, "0");
  const run = async (script: string, key: StoreKey, ...args: string[]): Promise<boolean> => {
    const keys = [logOf(key), `${logOf(key)}:head`, indexOf(key.owner)];
    return Number(await send(logOf(key), ["EVAL", script, "3", ...keys, keyText(key.id), ...args])) > 0;
  };
  const write = (
    key: StoreKey,
    previous: string | null,
    { version, data, title }: StoredRecord,
    replaces: boolean,
  ): Promise<boolean> => {
    const times = [sortable(Date.now()), sortable(oldest()), String(ttlMs ?? "")];
    return run(
      WRITE,
      key,
      previous ?? "",
      version,
      `${version} ${JSON.stringify(data)}`,
      ...times,
      String(replaces),
      JSON.stringify(title) ?? "",
    );
  };
  return {
    ttlMs,
    append: (key, previous, record) => write(key, previous, record, false),
    replace: (key, previous, record) => write(key, previous, record, true),
    isLatest: (key, version) => run(IS_LATEST, key, version),
    async read(key) {
      const rows = (await send(logOf(key), ["LRANGE", logOf(key), "0", "-1"])) as string[];
      return parseRecords(
        rows.map((row) => ({ version: row.slice(0, row.indexOf(" ")), data: row.slice(row.indexOf(" ")) })),
      );
    },
    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const range = [`(${sortable(before.updatedAt)}${before.tieBreak}`, `[${sortable(oldest())}`];
      const command = ["ZREVRANGEBYLEX", indexOf(owner), ...range, "LIMIT", "0", String(limit + 1)];
      const members = (await send(indexOf(owner), command)) as string[];
      const rows = members.map((each) => ({ id: each.slice(TIME_DIGITS), updated_at: each.slice(0, TIME_DIGITS) }));
      const heads = rows.map(({ id }) => `${logOf({ owner, id: JSON.parse(id) })}:head`);
      const titles =
        heads.length > 0
          ? ((await send(indexOf(owner), ["EVAL", TITLES, String(heads.length), ...heads])) as string[])
          : [];
      return toPage(
        rows.map((row, index) => listedRow({ ...row, title: titles[index] })),
        limit,
      );
    },
    delete: (key) => run(DELETE, key),
  };
}

/** Nothing is marked read-only, since a replica may be behind. */
function senderFor(client: RedisClient): (key: string, command: string[]) => Promise<unknown> {
  expectFunction(client?.sendCommand, "the client's sendCommand");
  if ("defineCommand" in client) throw invalid('a client of the package "redis"', "redisStore", "ioredis");
  surviveDisconnects(client);
  if ("masters" in client) return (key, command) => client.sendCommand(key, false, command);
  if ("getMasterNode" in client) return (_key, command) => client.sendCommand(false, command);
  return (_key, command) => client.sendCommand(command);
}
