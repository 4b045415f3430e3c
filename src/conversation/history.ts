import { KvchatError } from "../core/errors";
import { factsOf, type ImagePart } from "../core/images";
import type { Message } from "../core/messages";
import { imagesOf } from "../core/parts";
import { type HistoryView, staysInWindow, viewOf } from "../turn/window/history-view";
import { FIRST_WINDOW, type SavedWindow } from "../turn/window/policy";

/** One step in a conversation's life. A history is the sum of its changes. */
export interface Change {
  /** Forgets every message first. */
  readonly clear?: true;
  readonly added?: readonly { readonly message: Message; readonly parent: string | null }[];
  /** The window from each of these messages on. */
  readonly windows?: readonly { readonly at: string; readonly window: SavedWindow }[];
  /** The last message of the current branch. */
  readonly head?: string | null;
}

export interface Branch {
  /** The id of its last message, for `checkout`. */
  readonly id: string;
  readonly messages: readonly Message[];
  readonly current: boolean;
}

interface Entry {
  readonly message: Message;
  readonly parent: Entry | undefined;
  readonly index: number;
  /** The indexes of the pinned messages up to here; shared with the parent unless this is one. */
  readonly pinned: readonly number[];
}

/** The tree of messages, and the branch of it that is current. Nothing here costs more than it changes. */
export class History {
  /** The images of all its messages, by id. */
  readonly images = new Map<string, ImagePart>();
  readonly #entries = new Map<string, Entry>();
  readonly #windows = new Map<string, SavedWindow>();
  readonly #path: Entry[] = [];
  #messages: readonly Message[] | undefined;

  get head(): string | null {
    return this.#path.at(-1)?.message.id ?? null;
  }

  get messages(): readonly Message[] {
    this.#messages ??= Object.freeze(this.#path.map(({ message }) => message));
    return this.#messages;
  }

  has(id: string): boolean {
    return this.#entries.has(id);
  }

  find(id: string): { message: Message; parent: string | null } {
    const { message, parent } = this.#entry(id);
    return { message, parent: parent?.message.id ?? null };
  }

  apply({ clear, added = [], windows = [], head }: Change): void {
    if (clear) {
      this.#entries.clear();
      this.#windows.clear();
      this.images.clear();
      this.#moveTo(undefined);
    }
    for (const { message, parent: parentId } of added) {
      if (this.#entries.has(message.id))
        throw new KvchatError("INVALID_ARGUMENT", `Two messages have the id ${message.id}`);
      this.#entries.set(message.id, entryAfter(this.#tip(parentId), message));
      for (const image of imagesOf(message)) this.images.set(factsOf(image).id, image);
    }
    for (const { at, window } of windows) this.#windows.set(this.#entry(at).message.id, window);
    if (head !== undefined) this.#moveTo(this.#tip(head));
  }

  /** The one change that makes an empty history equal to this. */
  toChange(): Required<Omit<Change, "clear">> {
    return {
      added: Array.from(this.#entries.keys(), (id) => this.find(id)),
      windows: Array.from(this.#windows, ([at, window]) => ({ at, window })),
      head: this.head,
    };
  }

  /** Oldest first. */
  branches(): Branch[] {
    const tips = new Set(this.#entries.values());
    for (const { parent } of this.#entries.values()) if (parent) tips.delete(parent);
    const current = this.#path.at(-1);
    return Array.from(current ? tips.add(current) : tips, (tip) => ({
      id: tip.message.id,
      current: tip === current,
      get messages() {
        return Object.freeze(pathBelow(tip, []).map(({ message }) => message));
      },
    }));
  }

  /** The branch that ends at a message. */
  view(tipId: string | null = this.head): HistoryView {
    const tip = this.#tip(tipId);
    const own = pathBelow(tip, this.#path);
    const length = (tip?.index ?? -1) + 1;
    const shared = length - own.length;
    return viewOf(length, tip?.pinned ?? [], (i) => (i < shared ? this.#path[i] : own[i - shared])?.message);
  }

  /** The window in force after a message. It is never more than a window's length back. */
  windowAt(id: string | null): SavedWindow {
    for (let entry = this.#tip(id); entry && this.#windows.size > 0; entry = entry.parent) {
      const window = this.#windows.get(entry.message.id);
      if (window) return window;
    }
    return FIRST_WINDOW;
  }

  #tip(id: string | null): Entry | undefined {
    return id === null ? undefined : this.#entry(id);
  }

  #entry(id: string): Entry {
    const entry = this.#entries.get(id);
    if (entry === undefined)
      throw new KvchatError("NOT_FOUND", `The conversation has no message with the id ${String(id)}`);
    return entry;
  }

  #moveTo(tip: Entry | undefined): void {
    const own = pathBelow(tip, this.#path);
    this.#path.length = (tip?.index ?? -1) + 1 - own.length;
    for (const entry of own) this.#path.push(entry);
    this.#messages = undefined;
  }
}

/** The entries from where `tip`'s branch leaves `path`, down to `tip`. */
function pathBelow(tip: Entry | undefined, path: readonly Entry[]): Entry[] {
  const entries: Entry[] = [];
  for (let entry = tip; entry && path[entry.index] !== entry; entry = entry.parent) entries.push(entry);
  return entries.reverse();
}

function entryAfter(parent: Entry | undefined, message: Message): Entry {
  const index = (parent?.index ?? -1) + 1;
  const inherited = parent?.pinned ?? [];
  return { message, parent, index, pinned: staysInWindow(message) ? Object.freeze([...inherited, index]) : inherited };
}

/** Adds `messages` one after another, and makes the last the head. */
export function chain(parent: string | null, messages: readonly Message[]): Change {
  const added = messages.map((message, index) => ({ message, parent: messages[index - 1]?.id ?? parent }));
  return { added, head: messages.at(-1)?.id ?? parent };
}
