import type { PromptRequest } from "../core/engine";
import type { ChatTemplate } from "../llama/chat-template";
import type { Tokenizer } from "../llama/tokenizer";
import { type Abilities, probeAbilities } from "./abilities";
import { probeCallParser } from "./call-probe";
import { GENERIC_TEMPLATE } from "./generic-calls";

/** What has been found out about one template. Each thing is probed when a request first needs it. */
export class Dialect {
  readonly #abilities = new Map<boolean, Promise<Abilities>>();
  #generic: Promise<ChatTemplate> | undefined;

  constructor(
    private readonly template: ChatTemplate,
    private readonly tokenizer: Tokenizer,
  ) {}

  /** Many templates show a history differently once there are tools. */
  abilitiesFor({ tools = [] }: Pick<PromptRequest, "tools">): Promise<Abilities> {
    const { template, tokenizer } = this;
    const hasTools = tools.length > 0;
    const found =
      this.#abilities.get(hasTools) ??
      probeAbilities(template, hasTools, () => probeCallParser({ template, tokenizer }));
    this.#abilities.set(hasTools, found);
    return found;
  }

  genericTemplate(): Promise<ChatTemplate> {
    this.#generic ??= this.template.sibling(GENERIC_TEMPLATE);
    return this.#generic;
  }
}
