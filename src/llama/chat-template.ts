import { readFile } from "node:fs/promises";
import type { ReplyFormat as NativeFormat, TemplateHandle } from "../../binding/addon";
import { addon } from "../../binding/load";
import { expectString, invalid } from "../core/checks";
import { KvchatError, rethrowAs } from "../core/errors";
import { ifMissing } from "../core/files";
import type { JsonObject } from "../core/json";
import { parseJson } from "../core/json";
import type { OpenAIMessage } from "../core/openai-shape";
import { Serials } from "../core/serial";
import type { Reasoning } from "../core/template-options";
import { EFFORTS, isReasoningOff } from "../core/template-options";
import type { Model } from "./model";

export type ParsedReply = OpenAIMessage & { content: string };

export interface ReplyFormat extends Omit<NativeFormat, "handle"> {
  /** Absent where there is no template, and so nothing to parse. */
  handle?: NativeFormat["handle"];
  /** Reads the calls out of the reply's text, if the template has none of its own. */
  genericCalls?: ReplyFormat;
  /** How a call begins, if there is only one way. */
  callOpening?: string;
}

export interface TemplateInput {
  /** In OpenAI's format. */
  messages: JsonObject[];
  tools?: JsonObject[];
  toolChoice?: "auto" | "required" | "none";
  /** A JSON Schema for the reply. */
  schema?: JsonObject;
  reasoning?: Reasoning;
  /** More variables for the template. */
  variables?: JsonObject;
  /** The prompt goes on past any reasoning, to where the reply's text begins. */
  opensText?: true;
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
  readonly #efforts: readonly string[];
  readonly #parallelCalls: boolean;
  readonly #longRenderings = new Serials<string | undefined>();

  private constructor(
    private readonly model: Model,
    private readonly native: TemplateHandle,
    private readonly timeFormats: Record<string, string> = {},
    /** What the template searches messages for. Single words are left out, as those are names of fields. */
    readonly soughtTexts: readonly string[] = [],
  ) {
    const capabilities = JSON.parse(addon().templateCapabilities(native));
    this.#efforts = capabilities.reasoning_effort_levels;
    this.#parallelCalls = capabilities.supports_parallel_tool_calls;
  }

  /** `override` is a name built into llama.cpp, Jinja text, or the path of a file that has it. */
  static async load(model: Model, override: string | undefined): Promise<ChatTemplate> {
    const names = addon().templateBuiltInNames();
    const given =
      (override && (await readTemplateFile(override, names))) ?? model.info.metadata["tokenizer.chat_template"];
    if (given === undefined) {
      const advice = `If it is one, set the chatTemplate option to its Jinja text or to one of: ${names.join(", ")}`;
      const cause = "The model has no chat template, so it may not be a chat model";
      throw new KvchatError("INVALID_MODEL", `${cause}. ${advice}`);
    }
    const text = given.replace(/^\uFEFF/, "");
    const name = text.trim().toLowerCase();
    if (names.includes(name)) return new ChatTemplate(model, await addon().templateCreate(model.handle, name, false));
    if (!/\{[{%]/.test(text))
      throw invalid(`Jinja text, a file of it, or one of ${names.join(", ")}`, "chatTemplate", text);

    // A template that read the real clock would change the prefix at midnight.
    const timeFormats: Record<string, string> = { ...CLOCK_VARIABLES };
    const source = text.replace(CLOCK_CALL, (call, _quote, format, offset) => {
      timeFormats[`kvchat_time_${offset}`] = format;
      return `(kvchat_time_${offset} if kvchat_time_${offset} is defined else ${call})`;
    });
    const sought = [...new Set(text.match(SOUGHT_TEXT))].filter((each) => /\W/.test(each));
    const native = await addon().templateCreate(model.handle, source, true).catch(explainParseFailure);
    return new ChatTemplate(model, native, timeFormats, sought);
  }

  /** Long renderings run apart from short ones, and one at a time for each `owner`, so that they hold up nobody else. */
  async render({ time, reasoning, variables: given, ...input }: TemplateInput, owner?: string): Promise<Rendering> {
    const times = Object.entries(this.timeFormats).map(([name, format]) => [name, addon().formatTime(format, time)]);
    const effort = typeof reasoning === "string" ? { reasoning_effort: this.#nearestEffort(reasoning) } : {};
    const variables = { ...Object.fromEntries(times), ...effort, ...given };
    const { tools = [], toolChoice = "auto", parallelCalls = true } = input;
    const thinking = !isReasoningOff(reasoning, given);
    const inputs = {
      ...input,
      tools,
      toolChoice,
      thinking,
      parallelCalls: parallelCalls && this.#parallelCalls,
      variables,
    };
    const json = JSON.stringify(inputs);
    const isLong = json.length > SHORT.characters || input.messages.length > SHORT.messages;
    const render = async (): Promise<Rendering> => {
      const rendering = await addon().templateRender(this.native, json, isLong);
      return { ...rendering, thinkingEnd: rendering.thinkingEnd.trim() };
    };
    return isLong ? this.#longRenderings.run(owner, render) : render();
  }

  /** Another template for the same model. */
  sibling(source: string): Promise<ChatTemplate> {
    return ChatTemplate.load(this.model, source);
  }

  /** A template may refuse a level that it does not know. */
  #nearestEffort(effort: string): string {
    const rank = (level: string): number => (EFFORTS as readonly string[]).indexOf(level);
    const distance = (level: string): number => Math.abs(rank(level) - rank(effort));
    return this.#efforts.filter((level) => rank(level) >= 0).sort((a, b) => distance(a) - distance(b))[0] ?? effort;
  }
}

/** The text of the file that `given` names, or else `given` itself. Hugging Face also keeps templates in JSON files. */
async function readTemplateFile(given: string, builtIn: readonly string[]): Promise<string> {
  if (/\{[{%]|\0/.test(given) || builtIn.includes(given.trim().toLowerCase())) return given;
  const read = await readFile(given, "utf8")
    .catch(ifMissing)
    .catch(rethrowAs("INVALID_ARGUMENT", `Cannot read ${given}`));
  if (read === undefined) return given;
  const text = /\.json$/i.test(given) ? parseJson<JsonObject>(read, given)?.chat_template : read;
  // Python's Jinja, for which templates are written, does the same to line ends.
  return expectString(text, `the chat_template in ${given}`).replaceAll("\r\n", "\n");
}

/** llama.cpp often loses the reason, and says only "std::exception". */
function explainParseFailure(cause: Error): never {
  const reason = /std::exception$/.test(cause.message) ? "" : `. ${cause.message}`;
  throw new KvchatError("TEMPLATE_ERROR", `The chat template is not valid Jinja: it cannot be parsed${reason}`, {
    cause,
  });
}

/** Splits a reply's text as its template says. Undefined if the text does not have the template's form. */
export function parseReply({ handle }: ReplyFormat, text: string, isPartial: boolean): ParsedReply | undefined {
  try {
    return handle && JSON.parse(addon().parseReply(handle, text, isPartial));
  } catch {
    return undefined;
  }
}
