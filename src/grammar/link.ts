// Fills in the schemas that a template's grammar only names. vendor/patches/schemas.patch writes those lines.
import { KvchatError } from "../core/errors";
import type { Json, JsonObject } from "../core/json";
import { READINGS } from "./choices";
import { type ScalarRules, SchemaCompiler } from "./compiler";
import { attempt, Effort } from "./effort";
import { compileGbnf } from "./gbnf";
import { productive, type Rule } from "./rules";
import { asSchema, type Subschema } from "./subschemas";
import { SchemaDocument } from "./validation";

const DOCUMENT = /^\S+ ::= @document (\d+) ([^\n]*)$/;
const PLACEHOLDER = /^(\S+) ::= @schema (\d+) ([^\n]*)$/;
/** For one try at one schema, and for all of a grammar's strict and loose tries. A step takes some microseconds. */
const STEPS = { schema: 600_000, strict: 1_500_000, loose: 1_000_000 };

/** Gives the whole grammar, as the matcher reads it. */
export async function linkSchemas(grammar: string, signal?: AbortSignal): Promise<string> {
  const own: string[] = [];
  const texts = new Map<string, string>();
  const places = new Map<string, { name: string; pointer: string }[]>();
  for (const line of grammar.split("\n")) {
    const [, documentId, text] = DOCUMENT.exec(line) ?? [];
    const [, name, id, pointer] = PLACEHOLDER.exec(line) ?? [];
    if (documentId && text) texts.set(documentId, text);
    else if (!(name && id && pointer)) own.push(line);
    else (places.get(id) ?? places.set(id, []).get(id))?.push({ name, pointer: JSON.parse(pointer) });
  }

  const efforts = { strict: new Effort(STEPS.strict, signal), loose: new Effort(STEPS.loose, signal) };
  const [given, scalars] = [new Map<string, Rule>(), new Map()];
  for (const [id, wanted] of places) {
    const document = new SchemaDocument(JSON.parse(texts.get(id) ?? "{}"));
    const rules = await rulesFor(
      document,
      wanted.map(({ pointer }) => partAt(document.root, pointer)),
      efforts,
      scalars,
    );
    for (const [index, rule] of rules.entries()) given.set(wanted[index]?.name ?? "", rule);
  }
  const lines: string[] = [];
  for (const line of compileGbnf(own.join("\n"), () => undefined, given)) {
    if (lines.push(line) % 64 === 0) await efforts.strict.rest();
  }
  return lines.join("\n");
}

async function rulesFor(
  document: SchemaDocument,
  schemas: Subschema[],
  efforts: { strict: Effort; loose: Effort },
  scalars: ScalarRules,
): Promise<Rule[]> {
  for (const reading of READINGS) {
    const effort = reading === "loose" ? efforts.loose : efforts.strict;
    const compiler = new SchemaCompiler(document, effort.part(STEPS.schema), scalars, reading);
    const rules = await attempt(async () => {
      const rules = [true, ...schemas].map((schema) => compiler.ruleFor([schema]));
      await compiler.finish();
      return rules;
    });
    if (rules === undefined) continue;
    const [anything, ...wanted] = rules as [Rule, ...Rule[]];
    const alive = productive(wanted);
    if (wanted.every((rule) => alive.has(rule))) return wanted;
    if (reading === "intended") continue;
    if (schemas.includes(document.root))
      throw new KvchatError("INVALID_ARGUMENT", `No value can satisfy the schema ${sampleOf(document)}`);
    // A parameter that can have no value may still be left out.
    return wanted.map((rule) => (alive.has(rule) ? rule : anything));
  }
  throw new KvchatError("INVALID_ARGUMENT", `This schema has too many combinations to enforce: ${sampleOf(document)}`);
}

function sampleOf({ root }: SchemaDocument): string {
  return JSON.stringify(root).slice(0, 200);
}

function partAt(root: JsonObject, pointer: string): Subschema {
  const steps = pointer.split("/").slice(1);
  const inside = (value: Json | undefined, step: string): Json | undefined =>
    (value as JsonObject | undefined)?.[step.replaceAll("~1", "/").replaceAll("~0", "~")];
  return asSchema(steps.reduce(inside, root));
}
