import { invalid } from "../../core/checks";
import type { GenerationHooks, PromptRequest } from "../../core/engine";
import { contextOverflow } from "../../core/errors";
import { emptyUsage, type Generation } from "../../core/generation";
import type { GenerationSettings } from "../../core/generation-options";
import { readPrefix } from "../../core/generation-options";
import { isReasoningOff } from "../../core/template-options";
import { joinTokens } from "../../llama/tokenizer";
import { ReplyWriter } from "../../output/reply-writer";
import type { PromptBuilder } from "../../prompt/builder";
import { cellsOf } from "../../prompt/spans";
import { Job, type JobEnd } from "../../scheduler/job";
import type { Samplers } from "./samplers";

export interface GenerationParts extends Pick<PromptBuilder, "build" | "renderer"> {
  samplers: Samplers;
  contextSize: number;
  run(request: PromptRequest, job: Job, signal: AbortSignal | undefined): Promise<JobEnd>;
}

/** What the parser sees of a continued message, so that it keeps the white space that follows. */
const PROSE = "Text";

/** One reply from a local model: a job, and another with a shorter prompt each time it fills the window. */
export async function generateLocally(
  parts: GenerationParts,
  request: PromptRequest,
  given: GenerationSettings,
  hooks: GenerationHooks,
): Promise<Generation> {
  const { contextSize } = parts;
  const { prompt, format, continued } = await parts.build(request);
  if (continued && given.prefix) throw invalid("none, since the last message is continued,", "prefix", given.prefix);
  // A message's text must not pass for a call, so the grammar and parser read it only as the start of a value.
  const isProse = Boolean(continued) && !request.schema && !given.grammar;
  const options = continued ? { ...given, prefix: isProse ? PROSE : readPrefix(continued, "the last message") } : given;
  const prefix = await parts.renderer.encodePlain(continued ?? given.prefix, true);
  const usage = { ...emptyUsage(), promptTokens: cellsOf(prompt) + prefix.length };
  if (usage.promptTokens >= contextSize) throw contextOverflow("The prompt", usage.promptTokens, contextSize);

  const writer = new ReplyWriter(
    parts.renderer.tokenText,
    format,
    { ...options, isContinued: Boolean(continued) },
    prefix,
    hooks.onEvent,
  );
  // Some templates open a reasoning block whatever they are told; a budget of nothing closes it.
  const isSilenced = isReasoningOff(request.reasoning, request.templateVariables);
  const reasoningBudget = isSilenced || hooks.direct ? 0 : (options.reasoningBudget ?? -1);
  const usesFormat = format.structured || (format.reasons && reasoningBudget >= 0);
  const isCallRequired = request.toolChoice === "required" || typeof request.toolChoice === "object";
  const sampler = await parts.samplers.create(request, format, {
    ...options,
    reasoningBudget,
    ...(usesFormat && { format: format.handle, genericCalls: format.genericCalls?.handle }),
    opening: isCallRequired ? format.callOpening : undefined,
  });
  if (!sampler) return { ...writer.finish("aborted"), usage };
  try {
    const recent = prompt.tokens.subarray(Math.max(0, prompt.tokens.length - options.penaltyWindow));
    sampler.accept(recent.filter((token) => token >= 0));
    sampler.accept(prefix, { inReply: !isProse });
    hooks.onAccepted?.(usage.promptTokens);
    for (let current = prompt; ; ) {
      const contents = { ...current, tokens: joinTokens([current.tokens, writer.tokens]) };
      const allowed = (options.maxTokens ?? Infinity) - writer.generatedTokens;
      const room = Math.min(contextSize - 1 - cellsOf(contents), allowed);
      const output = { sampler, room, onToken: writer.push.bind(writer) };
      const job = new Job(contents, request.owner, hooks.background ?? false, output);
      const end = await parts.run(request, job, options.signal);
      if (current === prompt) usage.cachedTokens = job.cachedTokens ?? 0;
      const position = job.heldTokens ?? Infinity;
      if (current === prompt && position < prompt.knownLength)
        hooks.onMiss?.({ position, isInHead: position < prompt.headLength });
      usage.evaluatedTokens += job.evaluatedTokens;
      usage.generatedTokens = writer.generatedTokens;

      const shorter = end === "outOfRoom" ? await hooks.shorten?.(writer.tokens.length) : undefined;
      if (shorter) current = (await parts.build(shorter)).prompt;
      if (shorter && cellsOf(current) + writer.tokens.length < contextSize) continue;
      return { ...writer.finish(end === "cancelled" || options.signal?.aborted ? "aborted" : "contextFull"), usage };
    }
  } finally {
    sampler.dispose();
  }
}
