import { Journal, type StoreLocation } from "../conversation/journal";
import type { JsonObject } from "../core/json";
import type { PromptMessage } from "../core/messages";

/** One response's own messages. `followsGap`: the response that it continued has been deleted. */
type Entry = {
  id: string;
  parent?: string;
  time: number;
  messages: readonly PromptMessage[];
  tools?: readonly object[];
  followsGap?: true;
};

/** The tree of responses that go back to one request. It has each message once, so deleting a response leaves no copy. */
export class ChainLog {
  #journal: Journal;
  #entries: readonly Entry[] = [];

  constructor(private readonly location: StoreLocation) {
    this.#journal = new Journal(location);
  }

  async read(): Promise<void> {
    this.#journal = new Journal(this.location);
    const records = await this.#journal.readIfAny<{ entries: Entry[] }>(this.location.signal);
    this.#entries = records.flatMap(({ entries }) => entries);
  }

  /** The ids from the first response to this one; none if it is not in the log. */
  pathTo(id: string | undefined): string[] {
    return pathTo(id, this.#entries).map((entry) => entry.id);
  }

  /** A gap may part calls from their results. Then neither is shown. */
  historyOf(id: string | undefined): PromptMessage[] {
    const path = pathTo(id, this.#entries);
    const history = path.flatMap(({ messages, followsGap }, index) => {
      const own = messages.slice(followsGap ? messages.findIndex(({ role }) => role !== "tool") : 0);
      const reply = own.at(-1);
      return reply && path[index + 1]?.followsGap ? own.with(-1, { ...reply, toolCalls: undefined }) : own;
    });
    return joinContinued(history, path);
  }

  /** The latest of each name. */
  toolsOf(id: string | undefined): object[] {
    const tools = pathTo(id, this.#entries).flatMap((entry) => entry.tools ?? []);
    return [...new Map(tools.map((tool) => [(tool as { name: string }).name, tool])).values()];
  }

  /** Adds a response after the last of `path` that has not been deleted meanwhile, and drops branches that have expired. */
  add(
    id: string,
    path: readonly string[],
    messages: readonly PromptMessage[],
    tools: readonly object[] = [],
  ): Promise<void> {
    return this.#update((entries) => {
      const known = new Set(entries.map((entry) => entry.id));
      if (known.has(id)) return entries;
      const parent = path.findLast((each) => known.has(each));
      const added: Entry = {
        id,
        parent,
        time: Date.now(),
        messages,
        ...(tools.length > 0 && { tools }),
        ...(parent !== path.at(-1) && { followsGap: true }),
      };
      return unexpired([...entries, added], Date.now() - (this.location.store.ttlMs ?? Infinity));
    });
  }

  remove(id: string): Promise<void> {
    return this.#update((entries) => {
      const parent = entries.find((entry) => entry.id === id)?.parent;
      const others = entries.filter((entry) => entry.id !== id);
      return others.map((entry) => (entry.parent === id ? { ...entry, parent, followsGap: true } : entry));
    });
  }

  /** Starts again whenever another request has changed the log first. */
  async #update(edit: (entries: readonly Entry[]) => readonly Entry[]): Promise<void> {
    const { signal } = this.location;
    const recordOf = (entries: readonly Entry[]): JsonObject => ({ entries }) as unknown as JsonObject;
    for (; ; await this.read()) {
      const [before, after] = [this.#entries, edit(this.#entries)];
      const onlyGrows = before.every((entry, index) => entry === after[index]);
      if (onlyGrows && after.length === before.length) return;
      const record = recordOf(onlyGrows ? after.slice(before.length) : after);
      if (!(await this.#journal[onlyGrows ? "append" : "replace"](record, signal))) continue;
      this.#entries = after;
      return void (after.length === 0 && (await this.#journal.delete(signal)));
    }
  }
}

function pathTo(id: string | undefined, entries: readonly Entry[]): Entry[] {
  const byId = new Map<string | undefined, Entry>(entries.map((entry) => [entry.id, entry]));
  const path: Entry[] = [];
  for (let entry = byId.get(id); entry; entry = byId.get(entry.parent)) path.push(entry);
  return path.reverse();
}

/** A response with no input of its own went on from the reply before it, so the two are one message. */
function joinContinued(history: readonly PromptMessage[], path: readonly Entry[]): PromptMessage[] {
  const continuing = new Set(
    path.flatMap(({ messages, followsGap }) => (messages.length === 1 && !followsGap ? messages : [])),
  );
  const joined: PromptMessage[] = [];
  for (const message of history) {
    const start = continuing.has(message) && !joined.at(-1)?.toolCalls ? joined.pop() : undefined;
    joined.push(start ? { ...message, content: start.content + message.content, tokenIds: undefined } : message);
  }
  return joined;
}

/** An entry stays for as long as a response that continues it does. Parents come before their children. */
function unexpired(entries: readonly Entry[], oldest: number): Entry[] {
  const needed = new Set<string | undefined>();
  for (const { id, parent, time } of entries.toReversed())
    if (time >= oldest || needed.has(id)) needed.add(id).add(parent);
  return entries.filter(({ id }) => needed.has(id));
}
