import type { GenerationHooks, PromptRequest } from "../../core/engine";
import { contextOverflow } from "../../core/errors";
import { emptyUsage, type Generation } from "../../core/generation";
import type { GenerationSettings } from "../../core/generation-options";
import type { Model } from "../../llama/model";
import { Sampler } from "../../llama/sampler";
import type { TokenText } from "../../llama/token-text";
import { joinTokens } from "../../llama/tokenizer";
import { ReplyWriter } from "../../output/reply-writer";
import type { FormattedPrompt } from "../../prompt/builder";
import { Job, type JobEnd } from "../../scheduler/job";

export interface GenerationParts {
  model: Model;
  tokenText: TokenText;
  contextSize: number;
  build(request: PromptRequest): Promise<FormattedPrompt>;
  encodePrefix(text: string): Promise<Int32Array>;
  run(request: PromptRequest, job: Job, signal: AbortSignal | undefined): Promise<JobEnd>;
}

/** One reply from a local model: a job, and another with a shorter prompt each time it fills the window. */
export async function generateLocally(
  parts: GenerationParts,
  request: PromptRequest,
  options: GenerationSettings,
  hooks: GenerationHooks,
): Promise<Generation> {
  const { contextSize } = parts;
  let prompt = await parts.build(request);
  const prefix = await parts.encodePrefix(options.prefix);
  const usage = { ...emptyUsage(), promptTokens: prompt.tokens.length + prefix.length };
  if (usage.promptTokens >= contextSize) throw contextOverflow("The prompt", usage.promptTokens, contextSize);

  const { format } = prompt;
  const writer = new ReplyWriter(parts.tokenText, format, options, prefix, hooks.onEvent);
  // Some templates open a reasoning block whatever they are told; a budget of nothing closes it.
  const reasoningBudget = request.reasoning === false || hooks.direct ? 0 : (options.reasoningBudget ?? -1);
  const usesFormat = format.structured || (format.reasons && reasoningBudget >= 0);
  const sampler = await Sampler.from(parts.model, {
    ...options,
    reasoningBudget,
    ...(usesFormat && { format: format.handle }),
  });
  try {
    sampler.accept(prompt.tokens.subarray(Math.max(0, prompt.tokens.length - options.penaltyWindow)));
    sampler.accept(prefix, { inReply: true });
    for (let first = true; ; first = false) {
      const tokens = joinTokens([prompt.tokens, writer.tokens]);
      const room = Math.min(contextSize - 1, tokens.length + (options.maxTokens ?? Infinity) - writer.generatedTokens);
      const output = { sampler, room, onToken: writer.push.bind(writer) };
      const { format: _format, ...contents } = prompt;
      const job = new Job(
        { ...contents, tokens },
        { owner: request.owner, background: hooks.background ?? false, output },
      );
      const end = await parts.run(request, job, options.signal);
      if (first) usage.cachedTokens = job.cachedTokens ?? 0;
      usage.evaluatedTokens += job.evaluatedTokens;
      usage.generatedTokens = writer.generatedTokens;

      const shorter = end === "outOfRoom" ? await hooks.shorten?.(writer.tokens.length) : undefined;
      if (shorter) prompt = await parts.build(shorter);
      if (shorter && prompt.tokens.length + writer.tokens.length < contextSize) continue;
      return { ...writer.finish(end === "cancelled" ? "aborted" : "contextFull"), usage };
    }
  } finally {
    sampler.dispose();
  }
}
