import type { PromptMessage } from "../core/messages";
import { type ChatTemplate, parseReply, type ReplyFormat } from "../llama/chat-template";
import type { Tokenizer } from "../llama/tokenizer";
import { type CallAbilities, PROBE_TOOL, probeHistory, renderProbe } from "./abilities";

const RECIPIENT = /(^|\s)to=/;

type Parts = { template: ChatTemplate; tokenizer: Tokenizer };

/**
 * llama.cpp derives a parser from the template, and for a few gets it wrong. So the template's own words for a call, and
 * for the answer after its result, are given to that parser. Undefined if it misreads either.
 */
export async function probeCallParser(parts: Parts): Promise<Pick<CallAbilities, "opening"> | undefined> {
  const history = probeHistory("ucrau");
  const call = await wordsOf(parts, history, 1).catch(() => undefined);
  if (!call || !(await wordsOf(parts, history, 3).catch(() => undefined))) return undefined;
  const { format, text } = call;
  const beforeName = text.slice(0, text.indexOf(PROBE_TOOL.name));
  const closing = format.thinkingEnd ? beforeName.lastIndexOf(format.thinkingEnd) : -1;
  const afterThinking = closing < 0 ? 0 : closing + format.thinkingEnd.length;
  const own = text.slice(afterThinking).trimStart();
  // Up to the first thing that differs from call to call.
  const [opening = ""] = own.split(new RegExp(`${PROBE_TOOL.name}|call0000|\\d`));
  // Where a call names its recipient, reasoning is a message of its own. The header comes again, so there is no one opening.
  const reasonsApart = RECIPIENT.test(opening);
  return reasonsApart ? {} : { opening };
}

/** The part of the template's rendering of a reply that its parser reads as that reply, if there is one. */
async function wordsOf(
  { template, tokenizer }: Parts,
  history: readonly PromptMessage[],
  index: number,
): Promise<{ text: string; format: ReplyFormat } | undefined> {
  const [before, reply] = [history[index - 1]?.content ?? "", history[index]];
  const after = (prompt: string): string => prompt.slice(prompt.lastIndexOf(before) + before.length);
  const format = await renderProbe(template, history.slice(0, index), true);
  const header = after(format.prompt);
  const isRead = (text: string): boolean => {
    const { content, tool_calls: calls = [] } = parseReply(format, text, false) ?? {};
    const places = calls.map((call) => /place\d+q/.exec(call.function.arguments)?.[0]);
    return (content ?? "").trim() === reply?.content && places.join() === (reply.toolCalls ? "place1q" : "");
  };
  for (const end of [index + 1, index + 2]) {
    const written = await renderProbe(template, history.slice(0, end), true).then(
      ({ prompt }) => after(prompt),
      () => "",
    );
    // The reply starts where the header ends, or earlier if the history words the header differently.
    const differsAt = Math.max(
      0,
      [...header, ""].findIndex((character, at) => character !== written[at]),
    );
    for (const start of [differsAt, Math.max(0, written.lastIndexOf("<", differsAt))]) {
      const tokens = tokenizer.encode(written.slice(start), { parseSpecial: true, continues: true });
      const ending = tokens.findIndex((token, at) => at > 3 && tokenizer.endsGeneration(token));
      const rest = tokenizer.decode(tokens.subarray(0, ending < 0 ? undefined : ending), true);
      const withoutThinking = rest.split(format.thinkingEnd || "\0").at(-1) ?? "";
      for (const text of new Set([rest, format.thinkingEnd + rest, withoutThinking, reply?.content ?? ""])) {
        const prefixes = Array.from(text.matchAll(/\S/g), (match) => text.slice(0, match.index + 1));
        const found = prefixes.findLast(isRead);
        if (found) return { text: found, format };
      }
    }
  }
  return undefined;
}
