import { Journal } from "../conversation/journal";
import { claimFor, holderOf } from "../core/claims";
import type { Engine } from "../core/engine";
import { eraseFromCaches } from "../core/erasure";
import { hasCode } from "../core/errors";
import type { JsonObject } from "../core/json";
import type { PromptMessage } from "../core/messages";
import { ApiError } from "../protocols/api-error";
import type { Chain } from "../protocols/responses";
import type { Store } from "../stores/store";

/** A response's own log. One that 0.1.0 stored has no `chain`, and holds its whole history in `messages` instead. */
type Stored = { response: JsonObject; chain?: string; messages?: PromptMessage[] };
/** The log of a chain has each response's own messages once, so deleting the response leaves no copy. */
type Link = { id: string; parent?: string | undefined; messages: readonly PromptMessage[]; followsGap?: true };

/** One owner's responses. */
export class StoredResponses {
  constructor(
    private readonly engine: Engine,
    private readonly store: Store,
    private readonly owner: string | undefined,
    private readonly signal: AbortSignal,
  ) {}

  async get(id: string): Promise<Stored> {
    const [stored] = await this.#read<Stored>(this.#journal(id));
    return stored?.response ? stored : missing(id);
  }

  /** The responses that continue it go on without its messages. */
  async delete(id: string): Promise<void> {
    const own = this.#journal(id);
    const [stored] = await this.#read<Stored>(own);
    const chain = chainOf(id, stored) ?? missing(id);
    await this.#editChain(chain, (links) => {
      const parent = links.find((link) => link.id === id)?.parent;
      return links
        .filter((link) => link.id !== id)
        .map((link) => (link.parent === id ? { ...link, parent, followsGap: true } : link));
    });
    // The chain's name stays until the caches are erased, so that a retry can finish the job.
    if (stored?.response) await own.replace({ chain }, this.signal);
    await eraseFromCaches(this.engine, [holderOf(this.owner, chain)], { signal: this.signal }).catch((cause) => {
      console.error(cause);
      throw new ApiError(503, "cache_failed", "The response is gone, but its KV state is not yet; delete it again");
    });
    await own.delete(this.signal);
  }

  /** For the response `id`, which continues `parent`. */
  async chainFor(id: string, parent: string | undefined): Promise<Chain> {
    const stored = parent === undefined ? undefined : await this.get(parent);
    const chain = chainOf(parent ?? id, stored) ?? chainFrom(id);
    const claim = claimFor(this.owner, [holderOf(this.owner, chain)], this.store.ttlMs);
    let journal = this.#journal(chain);
    let logged = parent === undefined ? [] : await this.#readChain(journal);
    const inherited = parent !== undefined && stored?.messages ? [{ id: parent, messages: stored.messages }] : [];
    const path = pathTo(parent, [...inherited, ...logged]);
    if (path.at(-1)?.id !== parent) missing(parent);

    const save: Chain["save"] = async (response, messages) => {
      const first = logged.length === 0 ? inherited : [];
      for (
        let links: Link[] = [...first, { id, parent, messages }];
        !(await journal.append(recordOf(links), this.signal));
      ) {
        // Another branch has been added meanwhile, or a response deleted.
        journal = this.#journal(chain);
        logged = await this.#readChain(journal);
        const survivor = path.findLast((link) => logged.some((other) => other.id === link.id))?.id;
        links = [{ id, parent: survivor, messages, ...(survivor !== parent && { followsGap: true }) }];
      }
      await this.#journal(id).create({ response, chain }, this.signal);
    };
    return { history: historyOf(path), claim, save };
  }

  async #editChain(chain: string, edit: (links: Link[]) => Link[]): Promise<void> {
    const journal = this.#journal(chain);
    for (let isDone = false; !isDone; ) {
      const before = await this.#readChain(journal);
      const links = edit(before);
      if (before.length === 0) return;
      isDone = await journal.replace(recordOf(links), this.signal);
      if (isDone && links.length === 0) await journal.delete(this.signal);
    }
  }

  async #readChain(journal: Journal): Promise<Link[]> {
    return (await this.#read<{ links: Link[] }>(journal)).flatMap(({ links }) => links);
  }

  /** Empty if there is no such log. */
  #read<T>(journal: Journal): Promise<T[]> {
    return journal
      .read(async (all) => all as T[], this.signal)
      .catch((error) => (hasCode(error, "NOT_FOUND") ? [] : Promise.reject(error)));
  }

  #journal(id: string): Journal {
    return new Journal({ store: this.store, id, owner: this.owner });
  }
}

function chainFrom(firstId: string): string {
  return `chain_${firstId}`;
}

function chainOf(id: string, stored: Stored | undefined): string | undefined {
  return stored?.response ? (stored.chain ?? chainFrom(id)) : stored?.chain;
}

function recordOf(links: readonly Link[]): JsonObject {
  return { links } as unknown as JsonObject;
}

function pathTo(id: string | undefined, links: readonly Link[]): Link[] {
  const byId = new Map<string | undefined, Link>(links.map((link) => [link.id, link]));
  const path: Link[] = [];
  for (let link = byId.get(id); link; link = byId.get(link.parent)) path.push(link);
  return path.reverse();
}

/** A gap may part calls from their results. Then neither is shown. */
function historyOf(path: readonly Link[]): PromptMessage[] {
  return path.flatMap(({ messages, followsGap }, index) => {
    const own = messages.slice(followsGap ? messages.findIndex(({ role }) => role !== "tool") : 0);
    const reply = own.at(-1);
    return reply && path[index + 1]?.followsGap ? own.with(-1, { ...reply, toolCalls: undefined }) : own;
  });
}

function missing(id: string | undefined): never {
  throw new ApiError(404, "not_found", `No response has the id ${id}`);
}
