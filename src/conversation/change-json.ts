import { expectArray, expectInteger, expectObject, expectOneOf, expectString, is, isTime } from "../core/checks";
import type { StopReason } from "../core/generation";
import { frozenJson } from "../core/json";
import { freezeMessage, type Message, readStoredMessage } from "../core/messages";
import { readWindow, type SavedWindow } from "../turn/window/policy";
import type { Change } from "./history";

export type MessageJson = Message & { parent: string | null };

/** A `Change` as it is stored. */
export interface ChangeJson {
  clear?: true;
  messages?: MessageJson[];
  windows?: { at: string; window: SavedWindow }[];
  head?: string | null;
}

const STOP_REASONS: readonly StopReason[] = ["end", "stopString", "maxTokens", "contextFull", "aborted", "toolCalls"];

export function writeChange({ added, windows, ...rest }: Change): ChangeJson {
  const messages = added?.map(({ message, parent }) => {
    return { ...message, parent, ...(message.tokenIds && { tokenIds: message.tokenIds }) };
  });
  return { ...(messages && { messages }), ...(windows?.length && { windows: [...windows] }), ...rest };
}

/** Trusts nothing in `json`. */
export function readChange({ clear, messages = [], windows = [], head }: ChangeJson): Change {
  return {
    ...(clear === true && { clear }),
    added: expectArray(messages, "messages").map(readMessage),
    windows: expectArray(windows, "windows").map((entry) => {
      const { at, window } = expectObject(entry, "a window");
      const reported = expectInteger(window?.reported, "a window's reported", 0);
      return { at, window: { ...readWindow(window), reported } };
    }),
    head,
  };
}

function readMessage(json: MessageJson, index: number): { message: Message; parent: string | null } {
  const name = `message ${index + 1}`;
  const input = readStoredMessage(json, name);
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
