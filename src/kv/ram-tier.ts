import type { Claim } from "../core/claims";
import { isVoid } from "../core/claims";
import { digest } from "../core/digest";
import { Lru } from "../core/lru";
import type { Checkpoint, Segment } from "../core/saved-kv";
import { commonLength, type Scoped } from "../prompt/prompt";
import { positionAt, wholeSpans } from "../prompt/spans";

export interface StoredPath {
  /** In order. Each serves up to the start of the next, and the last up to `length`. */
  readonly segments: readonly Segment[];
  readonly length: number;
  /** The last one on the path. */
  readonly checkpoint: Checkpoint | undefined;
}

/** Returns a copy of a segment that holds nothing from `end` on, which is at `position`. */
export type Shorten = (segment: Segment, end: number, position: number) => Promise<Segment>;

interface Node extends Segment {
  tokens: Int32Array;
  data: Uint8Array;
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
    if (this.#holds === 0) this.#recency.trim((unlink) => unlink());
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

  /** Adds the part of the segment that continues the stored path of `prompt`'s tokens, if any. */
  addSegment(prompt: Scoped, { start, tokens, data }: Segment): void {
    if (isVoid(prompt.claim)) return;
    const end = start + tokens.length;
    const { nodes, length } = this.#walk(prompt, Math.min(end, prompt.tokens.length));
    const agreed = wholeSpans(prompt, start + commonLength(tokens, prompt.tokens, Infinity, 0, start));
    if (length < start || agreed <= length || (length < prompt.headLength && end > prompt.headLength)) return;
    const siblings = nodes.at(-1)?.children ?? this.#roots;
    const key = keyAt(prompt, length);
    const rest = tokens.subarray(length - start);
    const place = { start: length, position: positionAt(prompt, length), claim: prompt.claim };
    const node: Node = { ...place, tokens: rest, data, children: new Map(), checkpoints: new Map() };
    siblings.set(key, node);
    this.#admit(node, () => siblings.delete(key), [...nodes, node]);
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
  drop(segment: Segment): void {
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
      const shorter = await shorten(node, end, node.position + end - node.start).catch(() => undefined);
      if (shorter === undefined) return this.drop(node);
      // Making room for the copy may have stored a sequence that goes further.
      if (heirOf(node)?.end !== end) return this.#bequeath(node, heirOf, shorten);
      Object.assign(node, { tokens: shorter.tokens, data: shorter.data });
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

function bytesOf(entry: Node | Checkpoint): number {
  return entry.data.byteLength + ("tokens" in entry ? entry.tokens.byteLength : 0) + ENTRY_OVERHEAD;
}

function keyAt({ tokens, media, headLength, scope, seal = "" }: Scoped, offset: number): string {
  if (offset >= headLength)
    return `${offset} ${media.find(({ start }) => start === offset)?.key ?? tokens[offset]} ${scope}`;
  return offset > 0 ? `${offset}` : seal + digest(tokens.subarray(0, headLength));
}
