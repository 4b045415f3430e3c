import type { ReplyFormat, TemplateHandle } from "../../binding/addon";
import { addon } from "../../binding/load";
import { invalid } from "../core/checks";
import { KvchatError } from "../core/errors";
import type { JsonObject } from "../core/json";
import type { OpenAIMessage } from "../core/openai-shape";
import { Serials } from "../core/serial";
import type { Model } from "./model";

export type { ReplyFormat };

export interface TemplateInput {
  /** In OpenAI's format. */
  messages: JsonObject[];
  tools?: JsonObject[];
  toolChoice?: "auto" | "required" | "none";
  /** A JSON Schema for the reply. */
  schema?: JsonObject;
  thinking?: boolean;
  parallelCalls?: boolean;
  /** What the template takes for now, in milliseconds since 1970. */
  time: number;
}

export interface Rendering extends ReplyFormat {
  prompt: string;
}

const CLOCK_CALL = /strftime_now\(\s*(["'])(.*?)\1\s*\)/g;
/** Text in quotes that is tested with `in`, `startswith` or `endswith`. */
const SOUGHT_TEXT = /(?<=["'])[^"'\n]+(?=["']\s+(?:not\s+)?in\s)|(?<=swith\(\s*["'])[^"'\n]+/g;
/** The variables that llama.cpp fills from the clock. */
const CLOCK_VARIABLES = { date_string: "%d %b %Y", datetime: "%b %d %Y" };

/** Up to this, even a template that takes quadratic time is done in some milliseconds. */
const SHORT = { characters: 2 ** 15, messages: 64 };

/** A model's chat template, run by llama.cpp on a clock that the caller sets. */
export class ChatTemplate {
  readonly #hasTools: boolean;
  readonly #parallelCalls: boolean;
  readonly #longRenderings = new Serials<string | undefined>();

  private constructor(
    private readonly native: TemplateHandle,
    private readonly timeFormats: Record<string, string> = {},
    /** What the template searches messages for. Single words are left out, as those are names of fields. */
    readonly soughtTexts: readonly string[] = [],
  ) {
    const capabilities = JSON.parse(addon().templateCapabilities(native));
    this.#hasTools = capabilities.supports_tools && capabilities.supports_tool_calls;
    this.#parallelCalls = capabilities.supports_parallel_tool_calls;
  }

  /** `override` is a name built into llama.cpp, or Jinja text. */
  static async load(model: Model, override: string | undefined): Promise<ChatTemplate> {
    const names = addon().templateBuiltInNames();
    const given = override ?? model.info.metadata["tokenizer.chat_template"];
    if (given === undefined) {
      const advice = `If it is one, set the chatTemplate option to its Jinja text or to one of: ${names.join(", ")}`;
      const cause = "The model has no chat template, so it may not be a chat model";
      throw new KvchatError("INVALID_MODEL", `${cause}. ${advice}`);
    }
    const text = given.replace(/^\uFEFF/, "");
    const name = text.trim().toLowerCase();
    if (names.includes(name)) return new ChatTemplate(await addon().templateCreate(model.handle, name, false));
    if (!/\{[{%]/.test(text)) throw invalid(`Jinja text or one of ${names.join(", ")}`, "chatTemplate", text);

    // A template that read the real clock would change the prefix at midnight.
    const timeFormats: Record<string, string> = { ...CLOCK_VARIABLES };
    const source = text.replace(CLOCK_CALL, (call, _quote, format, offset) => {
      timeFormats[`kvchat_time_${offset}`] = format;
      return `(kvchat_time_${offset} if kvchat_time_${offset} is defined else ${call})`;
    });
    const sought = [...new Set(text.match(SOUGHT_TEXT))].filter((each) => /\W/.test(each));
    const native = await addon().templateCreate(model.handle, source, true).catch(explainParseFailure);
    return new ChatTemplate(native, timeFormats, sought);
  }

  /** Long renderings run apart from short ones, and one at a time for each `owner`, so that they hold up nobody else. */
  async render({ time, ...input }: TemplateInput, owner?: string): Promise<Rendering> {
    const times = Object.entries(this.timeFormats).map(([name, format]) => [name, addon().formatTime(format, time)]);
    const variables = Object.fromEntries(times);
    const { tools = [], toolChoice = "auto", thinking = true, parallelCalls = true } = input;
    if (!this.#hasTools && (tools.length > 0 || input.messages.some(({ role }) => role === "tool"))) {
      const advice = "Use a model that was trained for tools, or set the chatTemplate option to a template with them";
      throw new KvchatError("UNSUPPORTED", `The chat template cannot show the model tools and their calls. ${advice}.`);
    }
    const parallel = parallelCalls && this.#parallelCalls;
    const inputs = { ...input, tools, toolChoice, thinking, parallelCalls: parallel, variables };
    const json = JSON.stringify(inputs);
    const isLong = json.length > SHORT.characters || input.messages.length > SHORT.messages;
    const render = async (): Promise<Rendering> => addon().templateRender(this.native, json, isLong);
    return isLong ? this.#longRenderings.run(owner, render) : render();
  }
}

/** llama.cpp often loses the reason, and says only "std::exception". */
function explainParseFailure(cause: Error): never {
  const reason = /std::exception$/.test(cause.message) ? "" : `. ${cause.message}`;
  throw new KvchatError("TEMPLATE_ERROR", `The chat template is not valid Jinja: it cannot be parsed${reason}`, {
    cause,
  });
}

/** Splits a reply's text as its template says. Undefined if the text does not have the template's form. */
export function parseReply({ handle }: ReplyFormat, text: string, isPartial: boolean): OpenAIMessage | undefined {
  try {
    return JSON.parse(addon().parseReply(handle, text, isPartial));
  } catch {
    return undefined;
  }
}
