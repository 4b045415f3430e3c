import { randomUUID } from "node:crypto";
import { type Claim, claimFor, holderOf, isVoid } from "../core/claims";
import type { PromptRequest } from "../core/engine";
import { eraseFromCaches } from "../core/erasure";
import { hasCode, KvchatError } from "../core/errors";
import type { ReplyResult } from "../core/reply";
import { Serials } from "../core/serial";
import { ONLY_GRACE, untilAborted, withGrace, withSignals } from "../core/signals";
import { Lookahead, SUPERSEDED } from "../turn/lookahead";
import { asHandlersOf, refuseFromHandler } from "../turn/tools/reentry";
import { runTurn, type TurnInput } from "../turn/turn";
import { compose } from "../turn/window/compose";
import { readContext } from "../turn/window/context";
import { lastQuestion } from "../turn/window/history-view";
import type { SavedWindow } from "../turn/window/policy";
import { requestOf, type Setting } from "../turn/window/selector";
import { type Conduct, homeOf } from "./behaviour";
import { changeOf, type Placement } from "./placement";
import { Transcript } from "./transcript";

type Signal = AbortSignal | undefined;
type Task<T> = (signal: AbortSignal) => Promise<T>;
export type Asked = Omit<TurnInput, "history" | "window" | "inputs" | "waiter"> & Pick<Setting, "tools" | "context">;

/** A fork's blobs are linked to each of these, so a long line of forks keeps only its nearest and its first. */
const MAX_ANCESTORS = 8;
/** Objects that opened one stored conversation share a queue. */
const queues = new Serials<string>();

/** Runs one conversation's calls in order, each on a history that is up to date, and its work ahead between them. */
export class Runner {
  /** This conversation, then those that it was forked from. */
  readonly #holders: readonly string[];
  readonly #ttlMs: number | undefined;
  /** Renewed whenever the history is known to be current, so that a stale one cannot cache what was erased. */
  #claim: Claim;
  /** In a fork: the claim on the messages that it began with. */
  readonly #inherited: Claim | undefined;
  /** A fork may go on after its original was erased, but what it has of that text must not reach the disk again. */
  #hasErasedText = false;
  #lookahead: Lookahead | undefined;
  /** The context of a turn whose calls wait for `answer`, and the message that they follow. */
  #waiting: { head: string | null; context: string | undefined } | undefined;
  readonly #ownQueue = randomUUID();

  constructor(
    public transcript: Transcript,
    readonly conduct: Conduct,
    parent?: Runner,
  ) {
    const { owner, id, seal, journal } = transcript;
    const ancestors = parent ? parent.#holders : [];
    const kept = ancestors.length > MAX_ANCESTORS ? ancestors.toSpliced(-2, 1) : ancestors;
    // A snapshot may name any conversation. Erasing that one reaches it, but not the other way round.
    const isRestored = seal !== undefined && !journal && !parent;
    this.#holders = [...(isRestored ? [holderOf(owner, seal)] : []), holderOf(owner, id), ...kept];
    this.#ttlMs = parent ? parent.#ttlMs : journal?.store.ttlMs;
    this.#claim = this.#newClaim();
    if (parent === undefined) return;
    this.#inherited = { ...parent.#claim, expiresAt: Infinity };
    this.#hasErasedText = parent.#hasErasedText;
  }

  fork(): Runner {
    return new Runner(
      this.transcript.copy(),
      { ...this.conduct, setting: { ...this.conduct.setting, memo: new Map() } },
      this,
    );
  }

  /** The prompt up to where the next message's text will go. */
  nextPrompt(): PromptRequest {
    const { history } = this.transcript;
    return { ...requestOf(this.#setting, compose(history.view(), history.windowAt(history.head))), draft: "" };
  }

  /** Runs a task when the earlier ones have finished, and the history has caught up with the store. */
  change<T>(callers: Signal, task: Task<T>, { keepsWorkAhead = false } = {}): Promise<T> {
    return this.#inTurn(callers, async (signal) => {
      if (!keepsWorkAhead) this.#stopWorkAhead();
      const claim = this.#newClaim();
      if (this.transcript.journal && (await this.transcript.catchUp(signal))) this.#stopWorkAhead();
      this.#renew(claim);
      return task(signal);
    });
  }

  /** Resolves when no call is running or waiting, and runs `then` before another can start. */
  async whenQuiet<T>(signal: Signal, then: () => T | Promise<T>): Promise<T> {
    refuseFromHandler(this.#queue);
    while (queues.tailOf(this.#queue))
      await withGrace(signal, "an earlier call", Promise.resolve(queues.tailOf(this.#queue)));
    return then();
  }

  async reply(asked: Asked, findPlace: () => Placement): Promise<ReplyResult<unknown>> {
    let hasStarted = false;
    const run = (placement: Placement, context?: string): ReturnType<typeof runTurn> => {
      const { history } = this.transcript;
      const before = { history: history.view(placement.parent), window: history.windowAt(placement.parent) };
      return runTurn(
        { ...this.#setting, tools: asked.tools, context },
        { ...asked, ...before, inputs: placement.inputs, waiter: this.#queue },
      );
    };
    try {
      return await withSignals([asked.signal, asked.generation.signal], (either) =>
        this.change(either, async (signal) => {
          hasStarted = true;
          this.transcript.checkState();
          const placement = findPlace();
          const goesOn = placement.inputs[0]?.role === "tool" && this.#waiting?.head === placement.parent;
          const context =
            asked.context ?? (goesOn ? this.#waiting?.context : await this.#contextFor(placement, signal));
          const outcome = await run(placement, context);
          await this.transcript.commit(changeOf(this.transcript.history, placement, outcome), signal);
          const { head } = this.transcript.history;
          this.#waiting = outcome.result.stopReason === "toolCalls" ? { head, context } : undefined;
          this.#lookAhead().startWhenIdle();
          return outcome.result;
        }),
      );
    } catch (error) {
      if (hasStarted || !hasCode(error, "ABORTED")) throw error;
      // It was given up before it began. With the signal aborted, this only builds an empty result, and nothing is kept.
      return (await run({ parent: this.transcript.history.head, inputs: [] })).result;
    }
  }

  prefill(draft: string, signal: Signal): Promise<void> {
    return this.whenQuiet(signal, () => this.#lookAhead().prefill(draft, signal));
  }

  reload(callers: Signal): Promise<void> {
    return this.#inTurn(callers, async (signal) => {
      const { journal } = this.transcript;
      if (journal === undefined) throw new KvchatError("INVALID_ARGUMENT", "The conversation is in no store");
      this.#stopWorkAhead();
      const claim = this.#newClaim();
      this.transcript = await Transcript.open(journal, signal);
      this.#renew(claim);
    });
  }

  /** Erases the caches after `rewrite`, even if that fails, since a failed rewrite may still reach the store. */
  async erasing(signal: Signal, rewrite: () => Promise<void>): Promise<void> {
    try {
      await rewrite();
    } catch (error) {
      await this.#eraseCaches(signal, { keepsHistory: false }).catch(() => {});
      throw error;
    }
    await this.#eraseCaches(signal, { keepsHistory: true });
  }

  async #contextFor({ parent, inputs }: Placement, signal: AbortSignal): Promise<string | undefined> {
    const { context } = this.conduct;
    if (context === undefined) return undefined;
    const { history, owner } = this.transcript;
    const before = history.view(parent);
    const question = (inputs.find(({ role }) => role === "user") ?? lastQuestion(before))?.content ?? "";
    const request = {
      question,
      owner,
      signal,
      // Copying a long history is left to those who want it.
      get messages() {
        return before.slice(0, before.length);
      },
    };
    try {
      return readContext(await untilAborted(signal, () => asHandlersOf(this.#queue, async () => context(request))));
    } catch (error) {
      // The turn then ends as any aborted one does.
      if (signal.aborted) return undefined;
      throw error;
    }
  }

  get #queue(): string {
    const { journal, owner, id, createdAt, nonce } = this.transcript;
    return journal ? JSON.stringify([owner, id, createdAt, nonce]) : this.#ownQueue;
  }

  get #setting(): Setting {
    const { system, createdAt: time } = this.transcript;
    this.#hasErasedText ||= isVoid(this.#inherited);
    const home = { ...homeOf(this.transcript), ...(this.#hasErasedText && { cacheKey: undefined }) };
    return { ...this.conduct.setting, ...home, system, time, claim: this.#claim };
  }

  async #inTurn<T>(callers: Signal, task: Task<T>): Promise<T> {
    refuseFromHandler(this.#queue);
    return withSignals([callers, this.conduct.setting.engine.disposal], (signal) =>
      queues.run(this.#queue, () => task(signal).finally(() => this.#noticeErasure(signal)), signal),
    );
  }

  /** The policy's indexes may have text that another object has erased. */
  #renew(claim: Claim): void {
    if (isVoid(this.#claim)) this.conduct.setting.memo.clear();
    this.#claim = claim;
  }

  #newClaim(): Claim {
    return claimFor(this.transcript.owner, this.#holders, this.#ttlMs);
  }

  #eraseCaches(signal: Signal, { keepsHistory }: { keepsHistory: boolean }): Promise<void> {
    const kept = (): PromptRequest => {
      this.#claim = this.#newClaim();
      return this.nextPrompt();
    };
    this.conduct.setting.memo.clear();
    this.#waiting = undefined;
    return eraseFromCaches(this.conduct.setting.engine, this.#holders.slice(0, 1), {
      signal,
      ...(keepsHistory && { kept }),
    });
  }

  /** Whoever erased the text could not reach this process's memory, nor what it has written since. */
  async #noticeErasure(signal: Signal): Promise<void> {
    const { journal } = this.transcript;
    if (!journal?.wasErasedElsewhere) return;
    this.#stopWorkAhead();
    journal.wasErasedElsewhere = false;
    await this.#eraseCaches(signal, { keepsHistory: false }).catch(() => {});
  }

  #stopWorkAhead(): void {
    this.#lookahead?.controller.abort(SUPERSEDED);
    this.#lookahead = undefined;
  }

  #lookAhead(): Lookahead {
    const { history } = this.transcript;
    const keep = (window: SavedWindow, signal: AbortSignal): Promise<void> =>
      queues.run(this.#queue, async () => {
        if (signal.aborted || history.head === null) return;
        // The next turn queues behind this write.
        await this.transcript.offer([{ at: history.head, window }], ONLY_GRACE).catch(() => {});
      });
    this.#lookahead ??= new Lookahead(this.#setting, history.view(), history.windowAt(history.head), keep);
    return this.#lookahead;
  }
}
