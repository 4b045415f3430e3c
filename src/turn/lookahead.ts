import { isDeepStrictEqual } from "node:util";
import { keepAlive } from "../core/lifetime";
import { following, untilAborted, withSignals } from "../core/signals";
import type { HistoryView } from "./window/history-view";
import { type SavedWindow, savedWindow } from "./window/policy";
import { type Selection, type Setting, WindowSelector } from "./window/selector";

/** A plain reason to abort with. The default one's stack trace takes time, and holds on to the caller's request. */
export const SUPERSEDED = "superseded";

/**
 * The work that one state of a history allows before the next turn: choosing its window, then evaluating
 * the prompt up to the next message or through a draft of it.
 */
export class Lookahead {
  /** Whoever changes the history aborts it. */
  readonly controller = new AbortController();
  /** Aborted once somebody waits for the window, which must then no longer wait for an idle engine. */
  readonly #hurry = new AbortController();
  #selection: Promise<Selection> | undefined;
  #draft: AbortController | undefined;

  constructor(
    private readonly setting: Setting,
    private readonly history: HistoryView,
    private readonly window: SavedWindow,
    /** Saves a window that has moved, for the next turn to start from. */
    private readonly keep: (window: SavedWindow, signal: AbortSignal) => unknown = () => {},
  ) {}

  startWhenIdle(): void {
    const task = (): Promise<void> => (this.#draft ? Promise.resolve() : this.#prepare("", true));
    this.setting.engine.whenIdle(task, this.controller.signal);
  }

  /** Resolves when the draft is evaluated, a newer one has taken its place, or `signal` is aborted. */
  prefill(draft: string, signal?: AbortSignal): Promise<void> {
    this.#hurry.abort(SUPERSEDED);
    return keepAlive(this.#prepare(draft, false, signal));
  }

  async #prepare(draft: string, background: boolean, callers?: AbortSignal): Promise<void> {
    const { engine } = this.setting;
    const { controller, release } = following(this.controller.signal, callers);
    const { signal } = controller;
    this.#draft?.abort(SUPERSEDED);
    this.#draft = controller;
    try {
      const { request } = await untilAborted(signal, () => this.#selected());
      await engine.prepare(draft ? { ...request, draft } : request, { signal, background });
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      release();
    }
  }

  /** Chosen once, unless that fails. */
  #selected(): Promise<Selection> {
    const signals = [this.controller.signal, this.setting.engine.disposal];
    this.#selection ??= withSignals(signals, (signal) => this.#select(signal)).catch((error) => {
      this.#selection = undefined;
      throw error;
    });
    return this.#selection;
  }

  async #select(signal: AbortSignal): Promise<Selection> {
    const selector = new WindowSelector(this.setting, this.history, signal, { hurry: this.#hurry.signal });
    const selection = await selector.select(this.window, { maxTokens: this.history.at(-1)?.tokens });
    const next = savedWindow(selection.window, this.window.reported);
    if (!signal.aborted && !isDeepStrictEqual(next, this.window)) await this.keep(next, this.controller.signal);
    return selection;
  }
}
