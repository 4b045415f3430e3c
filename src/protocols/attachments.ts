// Clients and SDKs each have their own shape for a part of a message. All of them become text or an image.
import { KvchatError } from "../core/errors";
import { bytesOf, mediaTypeOf } from "../core/images";
import type { PartInput } from "../core/parts";

// biome-ignore lint/suspicious/noExplicitAny: other programs' shapes, which are checked after translation.
type LoosePart = Record<string, any>;

const TEXT_PARTS = ["text", "input_text", "output_text", "reasoning_text", "text-plain"];
const TEXT_FILES = /^text\/|^application\/(.*\+)?(json|xml|x-ndjson|(x-)?yaml)\b/i;
/** No character of a data URL's header, an address or a file name's dot is in base64. */
const NOT_BASE64 = /[:.]/;

export function partOf(part: LoosePart | string, name: string): PartInput {
  if (typeof part === "string") return { type: "text", text: part };
  const { type, text, refusal } = part ?? {};
  if (TEXT_PARTS.includes(type) && typeof text === "string") return { type: "text", text };
  if (type === "refusal" && typeof refusal === "string") return { type: "text", text: refusal };
  const { data, mediaType } = attachmentOf(part ?? {});
  if (data !== undefined && TEXT_FILES.test(mediaType))
    return { type: "text", text: new TextDecoder().decode(bytesOf(data, `a file in ${name}`)) };
  if (data !== undefined && (/^image\//i.test(mediaType) || (typeof type === "string" && type.includes("image"))))
    return { type: "image", data };
  const what = mediaType ? `a file of type ${JSON.stringify(mediaType)}` : `a part of type ${JSON.stringify(type)}`;
  throw new KvchatError(
    "UNSUPPORTED",
    `kvchat takes only text and images that are sent whole, but ${name} has ${what}`,
  );
}

function attachmentOf(part: LoosePart): { data?: Uint8Array | string; mediaType: string } {
  const { image_url: image, file, file_data, source, data, url } = part;
  const found = image?.url ?? image ?? file?.file_data ?? file_data ?? source?.data ?? source?.url ?? data ?? url;
  const given = found instanceof URL ? found.href : found;
  const mediaType = part.mediaType ?? part.mimeType ?? part.mime_type ?? source?.media_type ?? mediaTypeOf(given);
  const isBare = typeof given === "string" && !NOT_BASE64.test(given.slice(0, 256));
  return {
    data: isBare ? `data:;base64,${given}` : (given ?? undefined),
    mediaType: typeof mediaType === "string" ? mediaType : "",
  };
}
