// The schemas and tools of the scenarios `object` and `many-tools`.
import type { JsonObject } from "kvchat";
import { words } from "../../test/support/random";
import type { BenchTool } from "./contenders/contender";

const [text, integer, flag] = [{ type: "string" }, { type: "integer" }, { type: "boolean" }];

function objectOf(properties: JsonObject): JsonObject {
  return { type: "object", properties, required: Object.keys(properties), additionalProperties: false };
}

/** Each has 12 fields. */
export const FORMS: { name: string; request: string; schema: JsonObject }[] = [
  {
    name: "extracting",
    request: `Fill in the customer's record from this note. Ingrid Halvorsen, 42, is a pharmacist at Nordvik Health. She
lives at 18 Birch Lane in Bergen, Norway, and has been on the premium plan since 2019. She has 3 open tickets, and wants the newsletter.`,
    schema: objectOf({
      first_name: text,
      last_name: text,
      age: integer,
      occupation: text,
      employer: text,
      street_address: text,
      city: text,
      country: text,
      subscription_plan: { enum: ["free", "standard", "premium"] },
      customer_since: integer,
      open_tickets: integer,
      wants_newsletter: flag,
    }),
  },
  {
    name: "inventing",
    request: "Make up a catalogue entry for a kettle.",
    schema: objectOf({
      productName: text,
      brand: text,
      category: text,
      colour: text,
      material: text,
      priceInDollars: integer,
      weightInGrams: integer,
      warrantyYears: integer,
      countryOfOrigin: text,
      energyClass: { enum: ["A", "B", "C"] },
      inStock: flag,
      dishwasherSafe: flag,
    }),
  },
];

export const FIFTY_TOOLS: BenchTool[] = Array.from({ length: 50 }, (_, index) => {
  const [first = "", second = "", ...name] = words(4, index).split(" ");
  return {
    name: `${name.join("_")}_${index}`,
    description: words(10, 100 + index),
    parameters: objectOf({
      [first]: text,
      [`${second}_count`]: { ...integer, minimum: 0, maximum: 10 * index },
      mode: { enum: name },
    }),
  };
});
