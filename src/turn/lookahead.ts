import type { Change, History } from "../conversation/history";
import { keepAlive, onAbort } from "../core/lifetime";
import { type Selection, type Setting, WindowSelector } from "./window/selector";

/**
 * The work that one state of a history allows before the next turn: choosing its window, then evaluating
 * the prompt up to the next message or through a draft of it. Any change to the history cancels it.
 */
export class Lookahead {
  readonly #controller = new AbortController();
  #selection: Promise<Selection> | undefined;
  #draft: AbortController | undefined;

  constructor(
    private readonly setting: Setting,
    private readonly history: History,
    private readonly commit: (change: Change, signal: AbortSignal) => Promise<void>,
  ) {}

  cancel(): void {
    this.#controller.abort();
  }

  startWhenIdle(): void {
    const task = (): Promise<void> => (this.#draft ? Promise.resolve() : this.#prepare("", true));
    this.setting.engine.whenIdle(task, this.#controller.signal);
  }

  /** Resolves when the draft is evaluated, or a newer one has taken its place. */
  prefill(draft: string): Promise<void> {
    return keepAlive(this.#prepare(draft, false));
  }

  async #prepare(draft: string, background: boolean): Promise<void> {
    this.#draft?.abort();
    const own = new AbortController();
    this.#draft = own;
    const stopListening = onAbort(this.#controller.signal, () => own.abort());
    try {
      this.#selection ??= this.#select(background);
      const { request } = await this.#selection;
      if (own.signal.aborted) return;
      await this.setting.engine.prepare(draft === "" ? request : { ...request, draft }, {
        signal: own.signal,
        background,
      });
    } catch (error) {
      this.#selection = undefined;
      if (!own.signal.aborted) throw error;
    } finally {
      stopListening();
    }
  }

  async #select(background: boolean): Promise<Selection> {
    const { signal } = this.#controller;
    const { head } = this.history;
    const before = this.history.windowAt(head);
    const selector = new WindowSelector(this.setting, this.history.view(head, []), signal, { background });
    const selection = await selector.select(before, { maxTokens: this.history.view(head, []).at(-1)?.tokens });
    if (head !== null && selection.changedFrom(before)) {
      await this.commit(
        { windows: [{ at: head, window: { ...selection.window, reported: before.reported } }] },
        signal,
      );
    }
    return selection;
  }
}
