import { Journal } from "../conversation/journal";
import { hasCode } from "../core/errors";
import type { JsonObject } from "../core/json";
import type { PromptMessage } from "../core/messages";
import { ApiError } from "../protocols/api-error";
import { newId } from "../protocols/response-items";
import type { Chain } from "../protocols/responses";
import type { Store } from "../stores/store";

/**
 * A response holds its whole history, so that it outlives those before it. Past the window that would grow without
 * end, so it holds only its own messages, and names a log that all the later responses of its chain share.
 */
type Stored = { response: JsonObject; messages: PromptMessage[]; log?: string };
/** Says that response `id` continues `parent`, whose `messages` the log has once; without a parent, that it is deleted. */
type Link = { id: string; parent?: string; messages?: readonly PromptMessage[] };

/** One owner's responses. */
export class StoredResponses {
  constructor(
    private readonly store: Store,
    private readonly owner: string | undefined,
  ) {}

  async get(id: string): Promise<Stored> {
    const [stored] = await read<Stored>(this.#journal(id));
    return stored?.response ? stored : missing(id);
  }

  /** A log goes with the last response that uses it. */
  async delete(id: string): Promise<void> {
    const { log } = await this.get(id);
    await this.#journal(id).delete();
    const journal = log && this.#journal(log);
    if (!journal || (await read(journal)).length === 0) return;
    await append(journal, { id });
    const links = await read<Link>(journal);
    const deleted = new Set(links.filter((link) => !link.parent).map((link) => link.id));
    if (links.every((link) => deleted.has(link.id))) await journal.delete();
  }

  async chainAfter(parent: string | undefined): Promise<Chain> {
    const { messages = [], log } = parent === undefined ? {} : await this.get(parent);
    const journal = this.#journal(log ?? newId("log"));
    const links = log ? await read<Link>(journal) : [];
    if (log && links.length === 0) missing(parent);
    const parents = new Map(links.filter((link) => link.parent).map((link) => [link.id, link.parent]));
    const texts = new Map(links.filter((link) => link.messages).map((link) => [link.parent, link.messages]));
    const parts: Link["messages"][] = [messages];
    for (let at = parents.get(parent ?? ""); at; at = parents.get(at)) parts.push(texts.get(at));
    const history = parts.reverse().flatMap((part) => part ?? []);
    const save: Chain["save"] = async (response, added, isPastWindow) => {
      const usesLog = log !== undefined || (isPastWindow && parent !== undefined);
      if (usesLog) await append(journal, { id: response.id, parent, ...(!texts.has(parent) && { messages }) });
      const own = usesLog ? { messages: [...added], log: journal.key.id } : { messages: [...history, ...added] };
      await append(this.#journal(response.id), { response, ...own });
    };
    return { history, save };
  }

  #journal(id: string): Journal {
    return new Journal({ store: this.store, id, owner: this.owner });
  }
}

/** Empty if there is no such log. */
function read<T>(journal: Journal): Promise<T[]> {
  return journal
    .read(async (all) => all as T[])
    .catch((error) => (hasCode(error, "NOT_FOUND") ? [] : Promise.reject(error)));
}

/** Goes after whatever another branch of the chain has added meanwhile. */
async function append(journal: Journal, record: object): Promise<void> {
  await journal.append(record as JsonObject).catch(async (error) => {
    if (!hasCode(error, "CONFLICT") || (await read(journal)).length === 0) throw error;
    await append(journal, record);
  });
}

function missing(id: string | undefined): never {
  throw new ApiError(404, "not_found", `No response has the id ${id}`);
}
