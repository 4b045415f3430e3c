import {
  expectArray,
  expectInteger,
  expectObject,
  expectOneOf,
  expectString,
  invalid,
  is,
  isTime,
} from "../core/checks";
import type { StopReason } from "../core/generation";
import { factsOf, type ImagePart, readImage } from "../core/images";
import { frozenJson } from "../core/json";
import { freezeMessage, type Message, readStoredMessage } from "../core/messages";
import type { Part } from "../core/parts";
import { readWindow, type SavedWindow } from "../turn/window/policy";
import type { Change } from "./history";

/** An image's data is written once. Wherever it comes again, it is only named. */
export type PartJson = Part | { type: "image"; sameAs: string };
export type MessageJson = Omit<Message, "parts"> & { parts?: readonly PartJson[]; parent: string | null };
/** Those that the changes before this one have, by id. */
type Images = ReadonlyMap<string, ImagePart>;

/** A `Change` as it is stored. */
export interface ChangeJson {
  clear?: true;
  messages?: MessageJson[];
  windows?: { at: string; window: SavedWindow }[];
  head?: string | null;
}

const STOP_REASONS: readonly StopReason[] = ["end", "stopString", "maxTokens", "contextFull", "aborted", "toolCalls"];

export function writeChange({ added, windows, ...rest }: Change, earlier?: Images): ChangeJson {
  const written = new Set<string>();
  const writePart = (part: Part): PartJson => {
    if (part.type === "text") return part;
    const { id } = factsOf(part);
    if (written.has(id) || earlier?.has(id)) return { type: "image", sameAs: id };
    written.add(id);
    return part;
  };
  const messages = added?.map(({ message, parent }) => {
    const { parts, tokenIds } = message;
    return { ...message, parent, ...(parts && { parts: parts.map(writePart) }), ...(tokenIds && { tokenIds }) };
  });
  return { ...(messages && { messages }), ...(windows?.length && { windows: [...windows] }), ...rest };
}

/** Trusts nothing in `json`. */
export function readChange({ clear, messages = [], windows = [], head }: ChangeJson, earlier?: Images): Change {
  const own = new Map<string, ImagePart>();
  const readPart = (part: PartJson): Part => {
    if (part?.type !== "image") return part;
    const image =
      "sameAs" in part ? (own.get(part.sameAs) ?? earlier?.get(part.sameAs)) : readImage(part, "A stored image");
    if (image === undefined) throw invalid("an earlier image", "sameAs", part);
    own.set(factsOf(image).id, image);
    return image;
  };
  return {
    ...(clear === true && { clear }),
    added: expectArray(messages, "messages").map((json, index) => readMessage(json, index, readPart)),
    windows: expectArray(windows, "windows").map((entry) => {
      const { at, window } = expectObject(entry, "a window");
      const reported = expectInteger(window?.reported, "a window's reported", 0);
      return { at, window: { ...readWindow(window), reported } };
    }),
    head,
  };
}

function readMessage(
  json: MessageJson,
  index: number,
  readPart: (part: PartJson) => Part,
): { message: Message; parent: string | null } {
  const name = `message ${index + 1}`;
  const parts = expectObject(json, name).parts && expectArray(json.parts ?? [], `the parts of ${name}`).map(readPart);
  const input = readStoredMessage({ ...json, parts }, name);
  const { id, parent, time, tokens, stopReason, timings, tokenIds = [] } = json;
  const message = freezeMessage({
    id: expectString(id, `the id of ${name}`),
    time: isTime(time, `the time of ${name}`),
    ...input,
    tokens: expectInteger(tokens, `the tokens of ${name}`, 0),
    ...(stopReason !== undefined && { stopReason: expectOneOf(stopReason, "stopReason", STOP_REASONS) }),
    ...(timings !== undefined && { timings: frozenJson(expectObject(timings, "timings"), "timings") }),
    tokenIds: is.list(is.integer(0))(tokenIds, "tokenIds"),
  });
  return { message, parent: parent === null ? null : expectString(parent, `the parent of ${name}`) };
}
