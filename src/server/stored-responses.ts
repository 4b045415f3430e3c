import { Journal } from "../conversation/journal";
import { isKey } from "../core/checks";
import { claimFor, holderOf } from "../core/claims";
import type { Engine } from "../core/engine";
import { eraseFromCaches } from "../core/erasure";
import type { JsonObject } from "../core/json";
import type { PromptMessage } from "../core/messages";
import { ApiError } from "../protocols/api-error";
import { responseIdOf } from "../protocols/response-output";
import type { Archive, Chain } from "../protocols/responses";
import type { Store } from "../stores/store";
import { ChainLog } from "./chain-log";

/** A response's own log. One that 0.1.0 stored has no `chain`, and holds its whole history in `messages` instead. */
type Stored = { response?: JsonObject; chain?: string; messages?: PromptMessage[] };

/** One owner's responses. */
export class StoredResponses implements Archive {
  /** A request may refer to many items of one response. */
  readonly #outputs = new Map<string, JsonObject[] | undefined>();

  constructor(
    private readonly engine: Engine,
    private readonly store: Store,
    private readonly owner: string | undefined,
    private readonly signal: AbortSignal,
  ) {}

  async get(id: string): Promise<Stored> {
    const [stored] = await this.#journal(id).readIfAny<Stored>(this.signal);
    return stored?.response ? stored : missing(id);
  }

  async item(id: string): Promise<JsonObject> {
    const responseId = responseIdOf(isKey(id, "an item's id"));
    if (!this.#outputs.has(responseId)) {
      const [stored] = await this.#journal(responseId).readIfAny<Stored>(this.signal);
      this.#outputs.set(responseId, stored?.response?.output as JsonObject[] | undefined);
    }
    const item = this.#outputs.get(responseId)?.find((each) => each.id === id);
    if (item) return item;
    throw new ApiError(
      404,
      "not_found",
      `No stored response has the item ${id}. Send the item itself, with store: false.`,
      "input",
    );
  }

  /** The responses that continue it go on without its messages. */
  async delete(id: string): Promise<void> {
    const own = this.#journal(id);
    const [stored] = await own.readIfAny<Stored>(this.signal);
    const chain = stored?.chain ?? (stored?.response ? chainFrom(id) : missing(id));
    const log = this.#log(chain);
    await log.read();
    await log.remove(id);
    // The chain's name stays until the caches are erased, so that a retry can finish the job.
    await own.replace({ chain }, this.signal);
    await eraseFromCaches(this.engine, [holderOf(this.owner, chain)], { signal: this.signal }).catch((cause) => {
      console.error(cause);
      throw new ApiError(503, "cache_failed", "The response is gone, but its KV state is not yet; delete it again");
    });
    await own.delete(this.signal);
  }

  /** For the response `id`, which continues `parent`. */
  async chainFor(id: string, parent: string | undefined): Promise<Chain> {
    const stored = parent === undefined ? undefined : await this.get(parent);
    const chain = stored?.chain ?? chainFrom(parent ?? id);
    const claim = claimFor(this.owner, [holderOf(this.owner, chain)], this.store.ttlMs);
    const log = this.#log(chain);
    if (parent !== undefined) await log.read();
    if (parent !== undefined && stored?.messages) await log.add(parent, [], stored.messages);
    const path = log.pathTo(parent);
    if (path.at(-1) !== parent) missing(parent);
    const save: Chain["save"] = async (response, messages, tools) => {
      await log.add(id, path, messages, tools);
      await this.#journal(id).create({ response, chain }, this.signal);
    };
    return { history: log.historyOf(parent), tools: log.toolsOf(parent), claim, save };
  }

  #journal(id: string): Journal {
    return new Journal({ store: this.store, id, owner: this.owner });
  }

  #log(id: string): ChainLog {
    return new ChainLog({ store: this.store, id, owner: this.owner, signal: this.signal });
  }
}

function chainFrom(firstId: string): string {
  return `chain_${firstId}`;
}

function missing(id: string | undefined): never {
  throw new ApiError(404, "not_found", `No response has the id ${id}`);
}
