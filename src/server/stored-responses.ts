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
 * end, so it holds only its own messages, and the rest are the first records of a log that its chain shares.
 */
type Stored = { response: JsonObject; messages: PromptMessage[]; earlier?: { log: string; records: number } };

/** One owner's responses. */
export class StoredResponses {
  constructor(
    private readonly store: Store,
    private readonly owner: string | undefined,
  ) {}

  async get(id: unknown): Promise<Stored> {
    const [stored] = await this.#read(this.#journal(id), id);
    return stored?.response ? stored : missing(id);
  }

  async delete(id: string): Promise<void> {
    if (!(await this.#journal(id).delete())) missing(id);
  }

  async chainAfter(id: unknown): Promise<Chain> {
    const { messages = [], earlier } = id === undefined ? {} : await this.get(id);
    const log = earlier && this.#journal(earlier.log);
    const records = log ? await this.#read(log, id) : [];
    const history = [...records.slice(0, earlier?.records).flatMap((record) => record.messages), ...messages];
    const extendLog = async (): Promise<Stored["earlier"]> => {
      // If the log has gone on, another response has continued the same one, and this branch needs a log of its own.
      const isNext = earlier?.records === records.length && (await append(log, { messages }).catch(() => false));
      if (isNext) return { ...earlier, records: records.length + 1 };
      const branch = { log: newId("log"), records: 1 };
      return append(this.#journal(branch.log), { messages: history }).then(() => branch);
    };
    const save: Chain["save"] = async (response, added, isPastWindow) => {
      const before = earlier || (isPastWindow && history.length > 0) ? await extendLog() : undefined;
      await append(this.#journal(response.id), {
        response,
        messages: [...(before ? [] : history), ...added],
        earlier: before,
      });
    };
    return { history, save };
  }

  #journal(id: unknown): Journal {
    return new Journal({ store: this.store, id: id as string, owner: this.owner });
  }

  #read(journal: Journal, id: unknown): Promise<Stored[]> {
    const reading = journal.read(async (records) => records as unknown as Stored[]);
    return reading.catch((error) => (hasCode(error, "NOT_FOUND") ? missing(id) : Promise.reject(error)));
  }
}

async function append(journal: Journal | undefined, record: Partial<Stored>): Promise<true> {
  await journal?.append(record as JsonObject);
  return true;
}

function missing(id: unknown): never {
  throw new ApiError(404, "not_found", `No response has the id ${id}`);
}
