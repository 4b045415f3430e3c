import { Conversation, type JsonObject, loadEngine, tool } from "kvchat";
import type { Plan } from "../compare";
import { table } from "../statistics";

const text = { type: "string" };
const number = { type: "number" };

/** Each has a result that no model could guess, and a part of it that a right answer must repeat. */
const TOOLS: [name: string, description: string, properties: JsonObject, result: JsonObject, fact: string][] = [
  ["get_weather", "Gives the current weather in a city", { city: text }, { celsius: 17, sky: "hail" }, "17"],
  ["order_status", "Says where an order is", { order: number }, { location: "Rotterdam" }, "Rotterdam"],
  [
    "convert_currency",
    "Converts an amount of money",
    { amount: number, from: text, to: text },
    { converted: 873 },
    "873",
  ],
  ["find_contact", "Looks up a person's phone number", { name: text }, { phone: "555-0142" }, "0142"],
  ["stock_price", "Gives a company's share price", { company: text }, { dollars: 219 }, "219"],
];

const REQUESTS: Record<string, string[]> = {
  get_weather: [
    "What's the weather like in Lisbon?",
    "How warm is it in Nairobi right now?",
    "I'm heading to Oslo today. What is the temperature there?",
    "weather in tokyo",
  ],
  order_status: [
    "Where is order 1182?",
    "My parcel, number 77310, still hasn't come. Where is it?",
    "Can you track order 5 for me?",
    "I placed order 90210 last week and want to know where it is.",
  ],
  convert_currency: [
    "Convert 800 dollars to euros.",
    "How much is 120 pounds in yen?",
    "I have 9000 Swedish kronor. What is that in US dollars?",
    "Please exchange 50 EUR into CHF and tell me the amount.",
  ],
  find_contact: [
    "What is Maria's phone number?",
    "I need to call the dentist, Dr Okafor. Find the number.",
    "Look up Chen in my contacts.",
    "How can I reach Priya by phone?",
  ],
  stock_price: [
    "What is Apple's share price?",
    "How much does one share of Siemens cost?",
    "Tell me where Toyota's stock is trading.",
    "Price of Nvidia stock, please.",
  ],
};

/** How often a model, with its own template, calls the right one of five tools and then answers from the result. */
export async function toolUse({ model }: Plan): Promise<string> {
  const engine = await loadEngine(model);
  const tools = TOOLS.map(([name, description, properties, result]) => {
    const parameters = { type: "object", properties, required: Object.keys(properties) };
    return tool({ name, description, parameters, handler: () => result });
  });
  const rows: string[][] = [];
  for (const temperature of [0, undefined]) {
    let [called, answered] = [0, 0];
    for (const [name, , , , fact] of TOOLS) {
      for (const request of REQUESTS[name]!) {
        const chat = new Conversation(engine, { tools });
        const { message } = await chat.send(request, { temperature, seed: 1, maxTokens: 120, maxSteps: 2 });
        const isRight = chat.messages[1]?.toolCalls?.[0]?.name === name;
        called += Number(isRight);
        answered += Number(isRight && message.content.includes(fact));
      }
    }
    rows.push([temperature === 0 ? "Temperature 0" : "Default sampling", String(called), String(answered)]);
  }
  await engine.dispose();
  return table(["Of 20 requests", "Called the right tool", "And answered from its result"], rows);
}
