import { digest } from "../core/digest";
import { factsOf, type ImagePart } from "../core/images";
import { Memo } from "../core/memo";
import type { PictureHandle, Projector, Tile } from "../llama/projector";
import { type Span, textSpan } from "../prompt/spans";
import type { Job } from "./job";

const MEMO_BYTES = 256 * 2 ** 20;
const KEY_LENGTH = 4;

/** An engine's eyes: lays images out as spans, and encodes their tiles when a job reaches them. */
export class Vision {
  /** When a window has moved, its images are evaluated again but need not be encoded. */
  readonly #embeddings = new Memo<Float32Array>(MEMO_BYTES);
  /** The image that each job is part way through. */
  readonly #opened = new Map<Job, { image: ImagePart; picture: Promise<PictureHandle> }>();
  readonly #decoded = new WeakSet<ImagePart>();
  #loading: Promise<Projector> | undefined;

  /** `load` is not called until an image comes. */
  constructor(private readonly load: () => Promise<Projector>) {}

  get projector(): Promise<Projector> {
    this.#loading ??= this.load();
    return this.#loading;
  }

  async spansOf(image: ImagePart): Promise<Span[]> {
    return (await this.projector).layOut(image).map(({ tokens, cells, positions, floats }, chunk) => {
      if (tokens.length > 0 || cells === 0) return textSpan(tokens);
      const hash = Buffer.from(digest(`${factsOf(image).id} ${chunk}`), "hex");
      const key = Int32Array.from({ length: KEY_LENGTH }, (_, index) => hash.readInt32LE(4 * index) | (1 << 31));
      return { key, cells, positions, tile: { image, chunk, floats } };
    });
  }

  async check(image: ImagePart): Promise<void> {
    const projector = await this.projector;
    if (!this.#decoded.has(image)) projector.close(await this.#open(image, projector));
  }

  /** The memo is kept apart by scope, as its speed would tell which images others have sent. */
  async embeddingsOf(tile: Tile, job: Job): Promise<Float32Array> {
    const { scope, claim } = job.contents;
    const key = `${scope} ${factsOf(tile.image).id} ${tile.chunk}`;
    const known = this.#embeddings.get(key, claim);
    if (known) return known;
    const projector = await this.projector;
    const embeddings = await projector.encode(await this.#pictureOf(tile.image, job, projector), tile);
    this.#embeddings.add(key, embeddings, embeddings.byteLength, claim);
    return embeddings;
  }

  /** Frees the job's pixels, and ends an encoding that is under way. */
  async release(job: Job): Promise<void> {
    const opened = this.#opened.get(job);
    this.#opened.delete(job);
    const picture = await opened?.picture.catch(() => undefined);
    if (picture) (await this.projector).close(picture);
  }

  async dispose(): Promise<void> {
    await Promise.all(Array.from(this.#opened.keys(), (job) => this.release(job)));
    await (await this.#loading?.catch(() => undefined))?.dispose();
  }

  async #open(image: ImagePart, projector: Projector): Promise<PictureHandle> {
    const picture = await projector.open(image);
    this.#decoded.add(image);
    return picture;
  }

  #pictureOf(image: ImagePart, job: Job, projector: Projector): Promise<PictureHandle> {
    if (job.ended) return Promise.reject(new Error("The job has ended"));
    if (this.#opened.get(job)?.image !== image) void this.release(job);
    const opened = this.#opened.get(job) ?? { image, picture: this.#open(image, projector) };
    this.#opened.set(job, opened);
    return opened.picture;
  }
}
