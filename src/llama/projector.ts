import type { ImageChunk, PictureHandle, ProjectorHandle } from "../../binding/addon";
import { addon } from "../../binding/load";
import { bytesOf, factsOf, type ImagePart } from "../core/images";
import { type Context, type DecodeResult, STATUSES } from "./context";
import { requireGguf } from "./model-file";

export type { PictureHandle };

/** Models that take any resolution get images scaled down to this many tokens. A batch holds as many. */
export const MAX_TILE_CELLS = 1024;

/** One chunk of an image, which the projector turns into embeddings. */
export type Tile = { readonly image: ImagePart; readonly chunk: number; readonly floats: number };

/** Turns images into embeddings for one context's model, taking turns with it on its threads. */
export class Projector {
  private constructor(
    private readonly handle: ProjectorHandle,
    private readonly context: Context,
  ) {}

  static async load(path: string, context: Context, onGpu: boolean): Promise<Projector> {
    await requireGguf(path);
    const maxCells = Math.min(MAX_TILE_CELLS, context.info.batchSize);
    return new Projector(await addon().projectorCreate(context.handle, path, onGpu, maxCells), context);
  }

  /** How the image goes into a prompt. It needs only its size. */
  layOut(image: ImagePart): ImageChunk[] {
    return addon().projectorLayOut(this.handle, factsOf(image));
  }

  /** Decodes and scales the image. The result must be closed. */
  open(image: ImagePart): Promise<PictureHandle> {
    return addon().pictureOpen(this.handle, bytesOf(image.data, "an image"), factsOf(image));
  }

  async encode(picture: PictureHandle, { chunk, floats }: Tile): Promise<Float32Array> {
    const embeddings = new Float32Array(floats);
    await addon().pictureEncode(this.handle, picture, chunk, embeddings);
    return embeddings;
  }

  /** Also ends its encoding early. */
  close(picture: PictureHandle): void {
    addon().pictureClose(picture);
  }

  async evaluate(
    { image, chunk }: Tile,
    embeddings: Float32Array,
    sequence: number,
    position: number,
  ): Promise<DecodeResult["status"]> {
    const place = { size: factsOf(image), chunk, sequence, position };
    return STATUSES[await addon().projectorEvaluate(this.context.handle, this.handle, place, embeddings)];
  }

  async dispose(): Promise<void> {
    await addon().projectorDispose(this.handle);
  }
}
