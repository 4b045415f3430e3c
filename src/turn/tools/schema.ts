import { expectObject, invalid } from "../../core/checks";
import { KvchatError, rethrowAs } from "../../core/errors";
import { frozenJson, type JsonObject } from "../../core/json";
import { whyUnsatisfiable } from "../../grammar/contradictions";
import { SchemaDocument } from "../../grammar/validation";

type Outcome<Output> =
  | { readonly value: Output; readonly issues?: undefined }
  | { readonly issues: readonly { readonly message: string; readonly path?: readonly unknown[] | undefined }[] };

/** The parts of https://standardschema.dev that kvchat uses; zod, ArkType and others provide them. */
export interface StandardSchema<Output = unknown> {
  readonly "~standard": {
    readonly validate: (value: unknown) => Outcome<Output> | Promise<Outcome<Output>>;
    readonly jsonSchema: { readonly input: (options: { target: "draft-07" }) => Record<string, unknown> };
  };
}

/** A Standard Schema, or a plain JSON Schema. */
export type Schema = StandardSchema | (JsonObject & { "~standard"?: undefined });
export type ValueOf<S> = S extends StandardSchema<infer Output> ? Output : JsonObject;

export interface CompiledSchema {
  readonly json: JsonObject;
  /** Throws an error that says what is wrong. */
  validate(value: unknown): Promise<unknown>;
}

const MAX_SCHEMA_LENGTH = 2 ** 17;

export function compileSchema(schema: Schema, name: string, repair?: (json: JsonObject) => JsonObject): CompiledSchema {
  const standard = (schema as StandardSchema | undefined)?.["~standard"];
  if (standard && !standard.jsonSchema) throw invalid("a Standard Schema with a JSON Schema form", name, schema);
  const { $schema: _dialect, ...given } =
    standard?.jsonSchema.input({ target: "draft-07" }) ?? (expectObject(schema, name) as JsonObject);
  const whole = frozenJson(given as JsonObject, name);
  const { length } = JSON.stringify(whole);
  if (length > MAX_SCHEMA_LENGTH) throw invalid(`at most ${MAX_SCHEMA_LENGTH} characters of JSON`, name, length);
  const json = repair ? frozenJson(repair(whole), name) : whole;
  const contradiction = whyUnsatisfiable(json);
  if (contradiction) throw new KvchatError("INVALID_ARGUMENT", `No value can satisfy ${name}: ${contradiction}`);
  return { json, validate: (value) => (standard ? validateStandard(standard, value) : validatePlain(json, value)) };
}

async function validateStandard(standard: StandardSchema["~standard"], value: unknown): Promise<unknown> {
  const outcome = await standard.validate(value);
  if (!outcome.issues) return outcome.value;
  const step = (part: unknown): string => String((part as { key?: unknown })?.key ?? part);
  const faults = outcome.issues.map(({ message, path = [] }) => `${["#", ...path.map(step)].join("/")}: ${message}`);
  throw new Error(faults.join("; "));
}

async function validatePlain(json: JsonObject, value: unknown): Promise<unknown> {
  new SchemaDocument(json).validate(value);
  return value;
}

/** The validated value of a reply that was written to the schema. */
export async function parseValue(schema: CompiledSchema, text: string): Promise<unknown> {
  try {
    return await schema.validate(JSON.parse(text));
  } catch (cause) {
    return rethrowAs("INVALID_OUTPUT", `The reply ${text.slice(0, 200)} does not fit the schema`)(cause);
  }
}
