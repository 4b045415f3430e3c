// How request bodies are read. A hint or an unknown field is ignored; only what asks for a result that we would not give is refused.
import * as v from "valibot";
import { type Check, invalid } from "../core/checks";
import { isWithin } from "../core/json";
import { ApiError } from "./api-error";

/** Hears of each field, tool or item that is left out, such as `keep_alive` or `tools[].web_search`. */
export type Ignore = (name: string) => void;

/** Leaves room for a schema as deep as may be, in its wrappers. */
const MAX_BODY_DEPTH = 128;
/** Stands for a field's path, which is known only once the whole body has been read. */
export const HERE = "\0field";
const UNSUPPORTED = "\0unsupported";

export function readBody<Entries extends v.ObjectEntries>(
  entries: Entries,
  given: unknown,
  ignore: Ignore,
): v.InferOutput<v.ObjectSchema<Entries, undefined>> {
  if (!isWithin(given, MAX_BODY_DEPTH)) throw invalid(`at most ${MAX_BODY_DEPTH} levels`, "the request body", given);
  if (typeof given !== "object" || !given || Array.isArray(given))
    throw invalid("an object", "the request body", given);
  const result = v.safeParse(v.object(entries), given, { abortEarly: true });
  if (!result.success) throw errorOf(result.issues[0]);
  for (const [name, value] of Object.entries(given)) if (value !== null && !Object.hasOwn(entries, name)) ignore(name);
  return result.output;
}

/** Clients send null for what they have not set. */
export function maybe<Output>(schema: v.GenericSchema<unknown, Output>): v.GenericSchema<unknown, Output | undefined> {
  return v.optional(
    v.pipe(
      v.nullable(schema),
      v.transform((value) => value ?? undefined),
    ),
  );
}

/** A field with the limits of one of kvchat's own options. Its value stays as it was given. */
export function like<Given>(
  check: Check<Given, unknown>,
  adjust: (value: unknown) => unknown = (value) => value,
): v.GenericSchema<unknown, Given | undefined> {
  const checked = v.rawTransform<unknown, Given>(({ dataset, addIssue }) => {
    const value = adjust(dataset.value) as Given;
    try {
      if (value !== undefined) check(value, HERE);
    } catch (error) {
      addIssue({ message: (error as Error).message });
    }
    return value;
  });
  return maybe(v.pipe(v.unknown(), checked));
}

/** A field that is refused, unless its value asks for nothing more than we do anyway. */
export function refused(isHarmless: (value: unknown) => boolean = () => false): v.GenericSchema<unknown, unknown> {
  return maybe(v.custom(isHarmless, UNSUPPORTED));
}

export function unsupported(name: string, reason: string = ""): ApiError {
  return new ApiError(400, "unsupported_parameter", `kvchat does not support this value of "${name}"${reason}`, name);
}

/** Objects that are told apart by their `type`, which is `usual` if absent. One of any other type becomes `{ type: "other", name }`. */
export function byType<const Options extends v.VariantOptions<"type">>(
  options: Options,
  usual?: string,
): v.GenericSchema<unknown, v.InferOutput<Options[number]> | Other> {
  const variant = v.variant("type", options);
  const known = options.map(
    (option) =>
      (option as v.ObjectSchema<{ type: v.LiteralSchema<string, undefined> }, undefined>).entries.type.literal,
  );
  const other = v.pipe(
    v.object({ type: v.string() }),
    v.transform(({ type }): Other => ({ type: "other", name: type })),
  );
  const typed = v.pipe(
    v.looseObject({}),
    v.transform((given) => ({ ...given, type: given.type ?? usual })),
  );
  return v.pipe(
    typed,
    v.lazy((given) => (known.includes((given as { type: string }).type) ? variant : other)) as never,
  );
}

export type Other = { type: "other"; name: string };

/** A list, which may be given as the text of its one item. */
export function textOr<Output>(
  item: v.GenericSchema<unknown, Output>,
  fromText: (text: string) => object,
  limit: number = Infinity,
): v.GenericSchema<unknown, Output[]> {
  const listed = v.transform<unknown, unknown>((given) => (typeof given === "string" ? [fromText(given)] : given));
  const short = v.check<unknown, string>(
    (given) => !Array.isArray(given) || given.length <= limit,
    `Expected at most ${limit} items for ${HERE}`,
  );
  return v.pipe(v.unknown(), listed, short, v.array(item));
}

function errorOf({ type, path, message, expected, requirement, input, received }: v.BaseIssue<unknown>): ApiError {
  const name = (path ?? [])
    .map(({ key }) => (typeof key === "number" ? `[${key}]` : `.${key}`))
    .join("")
    .slice(1);
  if (message === UNSUPPORTED) return unsupported(name);
  if (input === undefined && received === "undefined")
    return new ApiError(400, "missing_required_parameter", `${name} is required`, name);
  const wanted = type === "max_length" ? `at most ${requirement} items` : (expected ?? "another value");
  // The library's own messages name no field.
  const own = message.startsWith("Invalid") ? invalid(wanted, name, input).message : message;
  return new ApiError(400, "invalid_value", own.replaceAll(HERE, name), name);
}
