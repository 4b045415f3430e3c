import { expectArray, expectObject, expectOneOf, invalid, is } from "./checks";
import { type ImagePart, readImage } from "./images";

export type TextPart = { readonly type: "text"; readonly text: string };
export type Part = TextPart | ImagePart;
/** An image is a file's bytes, or a data URL. */
export type PartInput = TextPart | { readonly type: "image"; readonly data: Uint8Array | string };
/** What a user says: text, or text and images in order. */
export type Content = string | readonly PartInput[];

const MAX_PARTS = 4096;
const MAX_IMAGES = 64;

/** `content` has all the text. Without an image there are no `parts`. */
export function readParts(given: readonly PartInput[], name: string): { content: string; parts?: readonly Part[] } {
  const count = expectArray(given, `the parts of ${name}`, MAX_PARTS).filter((part) => part?.type === "image").length;
  if (count > MAX_IMAGES) throw invalid(`at most ${MAX_IMAGES} images`, name, count);
  const parts = Array.from(given, (part): Part => {
    expectOneOf(expectObject(part, `a part of ${name}`).type, `the type of a part of ${name}`, ["text", "image"]);
    if (part.type === "image") return readImage(part, `An image in ${name}`);
    return Object.freeze({ type: "text", text: is.string()(part.text, `the text of ${name}`) });
  });
  const content = parts.flatMap((part) => (part.type === "text" ? part.text : [])).join("\n");
  return { content, ...(count > 0 && { parts: Object.freeze(parts) }) };
}

export function imagesOf({ parts = [] }: { parts?: readonly PartInput[] }): ImagePart[] {
  return parts.filter((part): part is ImagePart => part.type === "image");
}

/** The fields of a message that says this. */
export function fieldsOf(content: Content): { content: string; parts?: readonly PartInput[] } {
  return Array.isArray(content) ? { content: "", parts: content } : { content: content as string };
}
