import type { PromptRequest, StateKeeper } from "../../core/engine";
import { describeMismatch, type Fingerprint } from "../../core/saved-kv";
import type { Persistence } from "../../kv/blobs/persistence";
import type { Exporter } from "../../kv/transfer";
import { commonLength, type Prompt } from "../../prompt/prompt";

/** The local engine's side of snapshots. */
export function stateKeeper(
  build: (request: PromptRequest) => Promise<Prompt>,
  exporter: Exporter,
  fingerprint: () => Promise<Fingerprint>,
  persistence: Persistence | undefined,
): StateKeeper {
  return {
    async export(request) {
      const [holdings, identity] = await Promise.all([
        build(request).then((prompt) => exporter.holdingsOf(prompt)),
        fingerprint(),
      ]);
      const segments = [];
      for (const { read } of holdings.segments) segments.push(await read());
      return { fingerprint: identity, segments, checkpoints: holdings.checkpoints };
    },

    async import(request, state) {
      const mismatch = describeMismatch(state.fingerprint, await fingerprint());
      if (mismatch) return mismatch;
      if (state.segments.length === 0) return "Nothing of the conversation was cached when it was saved";
      const prompt = await build(request);
      let common = 0;
      const segments = state.segments.filter(({ start, tokens }) => {
        if (start !== common) return false;
        common += commonLength(tokens, prompt.tokens, Infinity, 0, start);
        return common > start;
      });
      await exporter.adopt(prompt, {
        segments,
        checkpoints: state.checkpoints.filter(({ position }) => position <= common),
      });
      const saved = state.segments.reduce((sum, { tokens }) => sum + tokens.length, 0);
      return common < saved
        ? `The prompt has changed after ${common} of ${saved} tokens, as with other tools or another template`
        : undefined;
    },

    forget: async (conversation) => persistence?.forget(conversation),
  };
}
