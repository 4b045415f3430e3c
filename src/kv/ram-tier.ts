import { digest } from "../core/digest";
import { Lru } from "../core/lru";
import type { Checkpoint, Segment } from "../core/saved-kv";
import { commonLength, type Scoped } from "../prompt/prompt";
import { wholeSpans } from "../prompt/spans";

export interface StoredPath {
  /** In order. Each serves up to the start of the next, and the last up to `length`. */
  readonly segments: readonly Segment[];
  readonly length: number;
  /** The last one on the path. */
  readonly checkpoint: Checkpoint | undefined;
}

interface Node extends Segment {
  /** By the offset where they branch off, their first token or media, and their scope. */
  readonly children: Map<string, Node>;
  readonly checkpoints: Map<number, Checkpoint>;
}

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

  constructor(readonly budget: number) {
    this.#recency = new Lru(budget);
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

  /** Adds the part of the segment that continues the stored path of `owner`'s tokens, if any. */
  addSegment(owner: Scoped, { start, tokens, data }: Segment): void {
    const end = start + tokens.length;
    const { nodes, length } = this.#walk(owner, Math.min(end, owner.tokens.length));
    const agreed = wholeSpans(owner, start + commonLength(tokens, owner.tokens, Infinity, 0, start));
    if (length < start || agreed <= length || (length < owner.headLength && end > owner.headLength)) return;
    const siblings = nodes.at(-1)?.children ?? this.#roots;
    const key = keyAt(owner, length);
    const rest = tokens.subarray(length - start);
    const node: Node = { start: length, tokens: rest, data, children: new Map(), checkpoints: new Map() };
    siblings.set(key, node);
    this.#admit(node, () => siblings.delete(key), [...nodes, node]);
  }

  /** Does nothing unless the tokens before the checkpoint are stored. */
  addCheckpoint(owner: Scoped, checkpoint: Checkpoint): void {
    const { nodes, length } = this.#walk(owner, checkpoint.length);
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
    for (const entry of [...checkpoints.values(), segment as Node]) {
      this.#recency.get(entry)?.();
      this.#recency.delete(entry);
    }
  }

  clear(): void {
    this.#recency.trim((unlink) => unlink(), 0);
  }

  #admit(entry: Node | Checkpoint, unlink: () => void, path: Node[]): void {
    const tokenBytes = "tokens" in entry ? entry.tokens.byteLength : 0;
    this.#recency.add(entry, unlink, entry.data.byteLength + tokenBytes + ENTRY_OVERHEAD);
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

function keyAt({ tokens, media, headLength, scope }: Scoped, offset: number): string {
  if (offset >= headLength)
    return `${offset} ${media.find(({ start }) => start === offset)?.key ?? tokens[offset]} ${scope}`;
  return offset > 0 ? `${offset}` : digest(tokens.subarray(0, headLength));
}
