import type { Claim } from "../core/claims";
import { isVoid } from "../core/claims";
import { digest } from "../core/digest";
import { Lru } from "../core/lru";
import type { Checkpoint, Segment } from "../core/saved-kv";
import { commonLength, type Scoped } from "../prompt/prompt";
import { positionAt, wholeSpans } from "../prompt/spans";

/** Its data goes up to `filled`. The cells of any other tokens are only live, and are copied when they have to leave. */
export type StoredSegment = Segment & { readonly filled: number };

export interface StoredPath {
  /** In order. Each serves up to the start of the next, and the last up to `length`. */
  readonly segments: readonly StoredSegment[];
  readonly length: number;
  /** The last one on the path. */
  readonly checkpoint: Checkpoint | undefined;
}

/** Returns a copy of a segment's data that holds nothing from `position` on. */
export type Shorten = (data: Uint8Array, position: number) => Promise<Uint8Array>;

interface Node extends StoredSegment {
  tokens: Int32Array;
  data: Uint8Array;
  filled: number;
  readonly position: number;
  /** That of the prompt that stored it, or of one that goes on from it. */
  claim: Claim | undefined;
  /** By the offset where they branch off, their first token or media, and their scope. */
  readonly children: Map<string, Node>;
  readonly checkpoints: Map<number, Checkpoint>;
}

/** Who still uses a node, and up to where. */
type Heir = { end: number; claim: Claim | undefined };

const ENTRY_OVERHEAD = 600;

/**
 * The RAM tier: a tree of segments in which a common prefix is held once.
 *
 * - A node is always more recently used than its children and checkpoints, so eviction takes leaves.
 * - A segment may be without data while its cells are live, so that a checkpoint can hang on it.
 * - Heads are roots, named by all of their tokens; below a head, every key includes the scope.
 */
export class RamTier {
  readonly #roots = new Map<string, Node>();
  readonly #recency: Lru<Node | Checkpoint, () => void>;
  #holds = 0;

  constructor(budget: number) {
    this.#recency = new Lru(budget);
  }

  get budget(): number {
    return this.#recency.budget;
  }

  set budget(bytes: number) {
    this.#recency.budget = bytes;
    this.#keepBudget();
  }

  get bytes(): number {
    return this.#recency.bytes;
  }

  /** What is stored of the first `limit` tokens. */
  find(wanted: Scoped, limit: number): StoredPath {
    const { nodes, length } = this.#walk(wanted, wholeSpans(wanted, limit));
    let checkpoint: Checkpoint | undefined;
    nodes.forEach((node, index) => {
      const end = nodes[index + 1]?.start ?? length;
      for (const candidate of node.checkpoints.values()) {
        if (candidate.length <= end && candidate.length > (checkpoint?.length ?? 0)) checkpoint = candidate;
      }
    });
    return { segments: nodes, length, checkpoint };
  }

  touch({ segments, checkpoint }: StoredPath): void {
    if (checkpoint) this.#recency.get(checkpoint);
    for (const segment of segments.toReversed()) this.#recency.get(segment as Node);
  }

  /** Continues the stored path of `prompt`'s tokens up to `end`. `data` holds nothing past that. False if it is not kept. */
  addSegment(prompt: Scoped, end: number, data?: Uint8Array): boolean {
    const { nodes, length: start } = this.#walk(prompt, end);
    if (isVoid(prompt.claim) || start >= end) return false;
    const siblings = nodes.at(-1)?.children ?? this.#roots;
    const key = keyAt(prompt, start);
    const node: Node = {
      start,
      position: positionAt(prompt, start),
      tokens: prompt.tokens.slice(start, end),
      data: data ?? new Uint8Array(),
      filled: data ? end : start,
      claim: prompt.claim,
      children: new Map(),
      checkpoints: new Map(),
    };
    siblings.set(key, node);
    this.#admit(node, () => siblings.delete(key), [...nodes, node]);
    return this.has(node);
  }

  has(segment: StoredSegment): boolean {
    return this.#recency.has(segment as Node);
  }

  /** Gives a segment the data of its tokens up to `end`. */
  fill(segment: StoredSegment, end: number, data: Uint8Array): void {
    const node = Object.assign(segment as Node, { data, filled: end });
    this.#recency.resize(node, bytesOf(node));
    this.#keepBudget();
  }

  /** Does nothing unless the tokens before the checkpoint are stored. */
  addCheckpoint(prompt: Scoped, checkpoint: Checkpoint): void {
    const { nodes, length } = this.#walk(prompt, checkpoint.length);
    const checkpoints = nodes.at(-1)?.checkpoints;
    if (length !== checkpoint.length || checkpoints === undefined || checkpoints.has(length)) return;
    checkpoints.set(length, checkpoint);
    this.#admit(checkpoint, () => checkpoints.delete(length), nodes);
  }

  /** Lets the tier pass its budget until `work` is done, so that what it adds is still there for it to use. */
  async overBudgetDuring<T>(work: () => Promise<T>): Promise<T> {
    this.#holds++;
    try {
      return await work();
    } finally {
      this.#holds--;
      // A busy tier may never be free of such work, so this does not wait for the others. Their entries are the newest.
      this.#recency.trim((unlink) => unlink());
    }
  }

  /** Forgets a segment and all that follows from it. */
  drop(segment: StoredSegment): void {
    const { children, checkpoints } = segment as Node;
    for (const child of children.values()) this.drop(child);
    for (const entry of [...checkpoints.values(), segment as Node]) this.#remove(entry);
  }

  /**
   * Drops the segments whose claims are void, except as far as `kept` or another conversation's segments go through them.
   * Returns when the first of the others expires.
   */
  async purge(shorten: Shorten, kept?: Scoped): Promise<number> {
    const path = kept && this.find(kept, kept.tokens.length);
    const heirOf = (node: Node): Heir | undefined => {
      const heirs = Array.from(node.children.values(), ({ start, claim }) => ({ end: start, claim }));
      if (path?.segments.at(-1) === node) heirs.push({ end: path.length, claim: kept?.claim });
      return heirs.sort((a, b) => b.end - a.end)[0];
    };
    let expiresAt = Infinity;
    // In this order, a node's children have been dealt with before it.
    for (const [node] of [...this.#recency]) {
      if (!("claim" in node)) continue;
      if (isVoid(node.claim)) await this.#bequeath(node, heirOf, shorten);
      if (this.#recency.has(node)) expiresAt = Math.min(expiresAt, node.claim?.expiresAt ?? Infinity);
    }
    return expiresAt;
  }

  /** Passes a node whose claim is void on to whoever uses most of it, cut to that length; or drops it. */
  async #bequeath(node: Node, heirOf: (node: Node) => Heir | undefined, shorten: Shorten): Promise<void> {
    const heir = this.#recency.has(node) ? heirOf(node) : undefined;
    if (heir === undefined) return this.drop(node);
    const { end, claim } = heir;
    if (end < node.start + node.tokens.length) {
      const position = node.position + end - node.start;
      const data = node.filled > end ? await shorten(node.data, position).catch(() => undefined) : node.data;
      if (data === undefined) return this.drop(node);
      // Making room for the copy may have stored a sequence that goes further.
      if (heirOf(node)?.end !== end) return this.#bequeath(node, heirOf, shorten);
      Object.assign(node, { tokens: node.tokens.slice(0, end - node.start), data, filled: Math.min(node.filled, end) });
      this.#recency.resize(node, bytesOf(node));
      for (const checkpoint of node.checkpoints.values()) if (checkpoint.length > end) this.#remove(checkpoint);
    }
    node.claim = claim;
  }

  clear(): void {
    this.#recency.trim((unlink) => unlink(), 0);
  }

  #remove(entry: Node | Checkpoint): void {
    this.#recency.get(entry)?.();
    this.#recency.delete(entry);
  }

  #admit(entry: Node | Checkpoint, unlink: () => void, path: Node[]): void {
    this.#recency.add(entry, unlink, bytesOf(entry));
    this.touch({ segments: path, length: 0, checkpoint: undefined });
    this.#keepBudget();
  }

  #keepBudget(): void {
    if (this.#holds === 0) this.#recency.trim((unlink) => unlink());
  }

  #walk(wanted: Scoped, limit: number): { nodes: Node[]; length: number } {
    const nodes: Node[] = [];
    let length = 0;
    for (let siblings = this.#roots; length < limit && siblings.size > 0; ) {
      const node = siblings.get(keyAt(wanted, length));
      if (node === undefined) break;
      nodes.push(node);
      length += commonLength(node.tokens, wanted.tokens, limit - length, 0, length);
      siblings = node.children;
    }
    return { nodes, length };
  }
}

/** The segments of a path that serve any token from `from` on, and up to where. */
export function stretchesOf(
  { segments, length }: StoredPath,
  from: number = 0,
): { segment: StoredSegment; end: number }[] {
  const all = segments.map((segment, index) => ({ segment, end: segments[index + 1]?.start ?? length }));
  return all.filter(({ end }) => end > from);
}

/** How far a path's data goes on from `from` without a gap. */
export function reachOf(path: StoredPath, from: number): number {
  const gap = stretchesOf(path, from).find(({ segment, end }) => segment.filled < end);
  return Math.max(from, gap ? gap.segment.filled : path.length);
}

function bytesOf(entry: Node | Checkpoint): number {
  return entry.data.byteLength + ("tokens" in entry ? entry.tokens.byteLength : 0) + ENTRY_OVERHEAD;
}

function keyAt({ tokens, media, headLength, scope, seal = "" }: Scoped, offset: number): string {
  if (offset >= headLength)
    return `${offset} ${media.find(({ start }) => start === offset)?.key ?? tokens[offset]} ${scope}`;
  return offset > 0 ? `${offset}` : seal + digest(tokens.subarray(0, headLength));
}
