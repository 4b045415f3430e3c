import { expectFunction, is, type Options, optional, readOptions } from "../../core/checks";
import { breathe } from "../../core/lifetime";
import { Serial } from "../../core/serial";
import type { Embedder } from "../../encoders/embedder";
import { pinnedBefore, snapToTurn } from "./compose";
import { lastQuestion } from "./history-view";
import type { WindowView } from "./policy";
import { isPolicy, type WindowPolicy } from "./policy";
import { type Embed, LexicalIndex, remembering, type SearchIndex, VectorIndex } from "./search";
import { truncateHead } from "./truncate-head";

const recallOptions = {
  /** Decides which turns leave. Default: `truncateHead()`. */
  policy: optional(isPolicy, truncateHead()),
  /** The most turns brought back at once. Default 2. */
  maxTurns: optional(is.integer(1), 2),
  /** The room kept for them. Default: an eighth of the window. */
  maxTokens: optional(is.integer(1)),
  /** Searches by vectors instead of by words: an embedder's, or those of a function that gives one for each text. */
  embed: optional(readEmbed),
};
export interface RecallOptions extends Options<typeof recallOptions> {}

function readEmbed(given: Embed | Pick<Embedder, "embed">, name: string): ReturnType<typeof remembering> {
  if (typeof given === "function") return remembering(given);
  expectFunction(given.embed, `${name}, or its embed,`);
  // The start of a long message is enough to find it by.
  return remembering((texts) => given.embed(texts, { truncate: true }));
}

const BATCH = 16;
const MAX_TRIED = 8;

/**
 * Brings back the turns outside the window that matter to the question. They keep their roles, and stand
 * just before the question, so the cached prefix survives.
 */
export function recall(options: RecallOptions = {}): WindowPolicy {
  const { policy, maxTurns, maxTokens, embed } = readOptions(recallOptions, options, "recall's options");
  const self: WindowPolicy = {
    kv: policy.kv,
    async select(view) {
      const { history, memo } = view;
      const room = maxTokens ?? Math.ceil(view.contextSize / 8);
      let window = snapToTurn(history, await policy.select({ ...view, budget: view.budget - room }));
      if (window.start === 0) return window;
      if (!memo.has(self)) memo.set(self, new Archive(embed ? new VectorIndex(embed) : new LexicalIndex()));
      const archive = memo.get(self) as Archive;
      await archive.extend(view, window.start);
      if (view.ahead) return window;

      const limit = Math.min(view.budget, (await view.measure(window)) + room);
      const passed = pinnedBefore(history, window.start);
      let tried = 0;
      for (const index of await archive.search(view)) {
        const turn = history.turnStart(index);
        if (index >= window.start || passed.has(turn)) continue;
        passed.add(turn);
        const wider = { ...window, recalled: [...(window.recalled ?? []), turn] };
        if ((history.at(index)?.tokens ?? 0) <= room && (await view.measure(wider)) <= limit) window = wider;
        if (window.recalled?.length === maxTurns || ++tried >= maxTurns + MAX_TRIED) break;
      }
      return window;
    },
  };
  return self;
}

/** The messages that have left one conversation's window, on any branch, each indexed once. */
class Archive {
  readonly #places: { id: string; index: number }[] = [];
  readonly #known = new Set<string | undefined>();
  readonly #writes = new Serial();

  constructor(private readonly index: SearchIndex) {}

  extend(view: WindowView, end: number): Promise<void> {
    const { history, signal } = view;
    return this.#writes.run(async () => {
      // A message's ancestors are always indexed before it.
      let from = end;
      while (from > 0 && !this.#known.has(history.at(from - 1)?.id)) from--;
      for (; from < end && !signal.aborted; from += BATCH) {
        const messages = history.slice(from, Math.min(from + BATCH, end));
        await this.index.add(
          messages.map(({ content }) => content),
          view,
        );
        for (const [offset, { id }] of messages.entries()) {
          this.#places.push({ id, index: from + offset });
          this.#known.add(id);
        }
        await breathe();
      }
    });
  }

  /** What matches the last question, as indexes in the current branch, best first. */
  async search(view: WindowView): Promise<number[]> {
    const { history } = view;
    const places = (await this.index.search(lastQuestion(history)?.content ?? "", view)).flatMap(
      (position) => this.#places[position] ?? [],
    );
    return places.filter(({ id, index }) => history.at(index)?.id === id).map(({ index }) => index);
  }
}
