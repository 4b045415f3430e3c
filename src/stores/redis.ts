import { expectFunction, is, type Options, optional, readOptions } from "../core/checks";
import { digest } from "../core/digest";
import { listedRow, readListOptions, toPage } from "./paging";
import { expiry, keyText, parseRecords } from "./rows";
import { type Store, type StoreKey, type StoreOptions, storeOptions } from "./store";

/** A connected client of the `redis` package. */
export interface RedisClient {
  sendCommand(args: string[]): Promise<unknown>;
}

const redisOptions = {
  ...storeOptions,
  /** Default `"kvchat:"`. */
  keyPrefix: optional(is.string(), "kvchat:"),
};
export interface RedisStoreOptions extends StoreOptions, Options<typeof redisOptions> {}

const TIME_DIGITS = 16;

/** An owner's index is a sorted set of "time id" members of equal score, so that it pages by both. */
const PREAMBLE = `
  local log, head, index, id = KEYS[1], KEYS[2], KEYS[3], ARGV[1]
  local version, member = unpack(redis.call('HMGET', head, 'version', 'member'))`;

const APPEND = `${PREAMBLE}
  local previous, next, row, now, oldest, ttl = unpack(ARGV, 2)
  if (version or '') ~= previous or (version and redis.call('EXISTS', log) == 0) then return 0 end
  if member then redis.call('ZREM', index, member) else redis.call('DEL', log) end
  redis.call('RPUSH', log, row)
  redis.call('HSET', head, 'version', next, 'member', now .. id)
  redis.call('ZADD', index, 0, now .. id)
  redis.call('ZREMRANGEBYLEX', index, '-', '(' .. oldest)
  for _, key in ipairs(KEYS) do
    if ttl == '' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ttl) end
  end
  return 1`;

const DELETE = `${PREAMBLE}
  if member then redis.call('ZREM', index, member) end
  return redis.call('DEL', log, head)`;

/** Conversations as Redis lists. They are as durable as the server's `appendfsync` setting. */
export function redisStore(client: RedisClient, options: RedisStoreOptions = {}): Store {
  expectFunction(client?.sendCommand, "the client's sendCommand");
  const { ttlMs, keyPrefix: prefix } = readOptions(redisOptions, options, "redisStore's options");
  const oldest = expiry(ttlMs);
  const indexOf = (owner: string | undefined): string => `${prefix}{${digest(keyText(owner))}}`;
  const logOf = ({ owner, id }: StoreKey): string => `${indexOf(owner)}:${digest(keyText(id))}`;
  const sortable = (time: number): string => String(Math.max(0, time)).padStart(TIME_DIGITS, "0");
  const run = async (script: string, key: StoreKey, ...args: string[]): Promise<boolean> => {
    const keys = [logOf(key), `${logOf(key)}:head`, indexOf(key.owner)];
    return Number(await client.sendCommand(["EVAL", script, "3", ...keys, keyText(key.id), ...args])) > 0;
  };
  return {
    append(key, previous, { version, data }) {
      const times = [sortable(Date.now()), sortable(oldest()), String(ttlMs ?? "")];
      return run(APPEND, key, previous ?? "", version, `${version} ${JSON.stringify(data)}`, ...times);
    },
    async read(key) {
      const rows = (await client.sendCommand(["LRANGE", logOf(key), "0", "-1"])) as string[];
      return parseRecords(
        rows.map((row) => ({ version: row.slice(0, row.indexOf(" ")), data: row.slice(row.indexOf(" ")) })),
      );
    },
    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const range = [`(${sortable(before.updatedAt)}${before.tieBreak}`, `[${sortable(oldest())}`];
      const command = ["ZREVRANGEBYLEX", indexOf(owner), ...range, "LIMIT", "0", String(limit + 1)];
      const members = (await client.sendCommand(command)) as string[];
      const rows = members.map((each) => ({ id: each.slice(TIME_DIGITS), updated_at: each.slice(0, TIME_DIGITS) }));
      return toPage(rows.map(listedRow), limit);
    },
    delete: (key) => run(DELETE, key),
  };
}
