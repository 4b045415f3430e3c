import type { PrefixCache } from "../kv/prefix-cache";
import type { Context, DecodeResult } from "../llama/context";
import type { Tile } from "../llama/projector";
import { positionAt } from "../prompt/spans";
import type { Job, RunningJob } from "./job";
import type { Vision } from "./vision";

/** Takes jobs past the tiles of their images. A tile is encoded beside other jobs' steps, and evaluated in a step of its own. */
export class TileSteps {
  readonly #encodings = new WeakMap<Job, { tile: Tile; embeddings?: Float32Array }>();

  /** `onEncoded` is called when a job that had to wait can go on, or has failed. */
  constructor(
    private readonly vision: Vision,
    private readonly context: Context,
    private readonly cache: PrefixCache,
    private readonly onEncoded: () => void,
  ) {}

  /** Whether the job is at a tile that has been encoded. If it is at one that has not, this starts the work. */
  isReady({ job, nextMedia }: RunningJob): boolean {
    const tile = nextMedia?.tile;
    const current = this.#encodings.get(job);
    if (tile === undefined || current?.tile === tile) return tile !== undefined && current?.embeddings !== undefined;
    const encoding: { tile: Tile; embeddings?: Float32Array } = { tile };
    this.#encodings.set(job, encoding);
    const release = (): Promise<void> => this.vision.release(job);
    if (current === undefined) job.result.then(release, release);
    this.vision
      .embeddingsOf(tile, job)
      .then((embeddings) => Object.assign(encoding, { embeddings }), job.fail.bind(job))
      .finally(this.onEncoded);
    return false;
  }

  async step(running: RunningJob): Promise<DecodeResult["status"]> {
    const { job, sequence, nextMedia } = running;
    const { tile, embeddings } = this.#encodings.get(job) ?? {};
    if (!tile || !embeddings || !nextMedia) return "interrupted";
    const position = positionAt(job.contents, sequence.length);
    const status = await (await this.vision.projector).evaluate(tile, embeddings, sequence.id, position);
    if (status === "ok") running.advance(nextMedia.key.length, 0, -1, () => new Float32Array());
    // A tile of several batches may have found room for only the first.
    else if (status === "interrupted" || this.context.length(sequence.id) > position) this.cache.rollBack(sequence);
    return status;
  }
}
