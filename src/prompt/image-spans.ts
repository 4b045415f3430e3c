import { KvchatError } from "../core/errors";
import type { ImagePart } from "../core/images";
import { joinTokens } from "../llama/tokenizer";
import type { Retained } from "./fragments";
import { type Span, textSpan } from "./spans";

/** Gives the spans that stand for an image, with the model's own tokens around them. */
export type ImageLayout = (image: ImagePart) => Promise<readonly Span[]>;

/** An image goes through the template as one character, with this mark before it. */
export type MarkedImage = { id: number; image: ImagePart };

export const refuseImages: ImageLayout = async () => {
  const advice = "Load a vision model, and give it its mmproj file as `projector` (--projector)";
  throw new KvchatError("UNSUPPORTED", `This model takes only text, and a message has an image. ${advice}.`);
};

/** Puts the images of one rendering into its tokens, and finds them there again. */
export class PlacedImages {
  /** Each image's character, and the keys that take its place. */
  readonly runs: Retained[] = [];
  readonly #media: Span[] = [];

  static async from(
    images: readonly MarkedImage[],
    marks: ReadonlyMap<number, number>,
    layOut: ImageLayout,
  ): Promise<PlacedImages> {
    const placed = new PlacedImages();
    for (const { id, image } of images.toSorted((a, b) => (marks.get(a.id) ?? 0) - (marks.get(b.id) ?? 0))) {
      const [spans, start] = [await layOut(image), marks.get(id)];
      if (start === undefined) throw new KvchatError("TEMPLATE_ERROR", "The chat template leaves out an image");
      placed.runs.push({ start, end: start + 1, tokens: [...joinTokens(spans.map(({ key }) => key))] });
      placed.#media.push(...spans.filter(({ tile }) => tile));
    }
    return placed;
  }

  /** It must be given the prompt's tokens in order. */
  spansOf(tokens: Int32Array): Span[] {
    const spans: Span[] = [];
    let start = 0;
    for (let at = 0; at < tokens.length && this.#media.length > 0; at++) {
      const media = (tokens[at] ?? 0) < 0 && this.#media.shift();
      if (!media) continue;
      spans.push(textSpan(tokens.subarray(start, at)), media);
      start = at + media.key.length;
      at = start - 1;
    }
    return [...spans, textSpan(tokens.subarray(start))];
  }
}
