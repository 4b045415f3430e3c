import { Conversation, type JsonObject, type LocalEngine, loadEngine, tool } from "kvchat";
import type { Plan } from "../compare";
import { repeated, table } from "../statistics";

const text = { type: "string" };
const number = { type: "number" };

/** Each has a result that no model could guess, and a part of it that a right answer must repeat. */
type Described = [name: string, description: string, properties: JsonObject, result: JsonObject, fact: string];

const TUNED_TOOLS: Described[] = [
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

const FRESH_TOOLS: Described[] = [
  ["flight_gate", "Gives the gate that a flight leaves from", { flight: text }, { gate: "B47" }, "B47"],
  ["account_balance", "Reads the balance of a bank account", { account: text }, { euros: 642 }, "642"],
  ["book_table", "Reserves a table at a restaurant", { restaurant: text, people: number }, { booking: "QX81" }, "QX81"],
  ["find_book", "Says which shelf of the library a book is on", { title: text }, { shelf: 36 }, "36"],
  ["driving_time", "Estimates a drive between two places", { from: text, to: text }, { minutes: 94 }, "94"],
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
  flight_gate: [
    "Which gate does flight LH441 leave from?",
    "I'm on BA117. Where do I board?",
    "gate for KL 1002",
    "Could you check the gate of flight AF66?",
  ],
  account_balance: [
    "How much is in my savings account?",
    "Show the balance of account 5531.",
    "Is there any money left in the joint account? How much?",
    "What's my checking balance?",
  ],
  book_table: [
    "Book a table for four at Luigi's.",
    "We are six and want to eat at the Golden Carp. Reserve it and give me the reference.",
    "Get me a table for 2 at Nando's, please.",
    "Reserve Chez Anne for three people.",
  ],
  find_book: [
    "Which shelf is Middlemarch on?",
    "Where in the library can I find Dune?",
    "I'm looking for the book Beloved.",
    "Locate The Hobbit for me.",
  ],
  driving_time: [
    "How long is the drive from Leeds to Hull?",
    "If I take the car from Lyon to Geneva, how many minutes will it take?",
    "Driving time Austin to Waco?",
    "Estimate my drive from home to the airport.",
  ],
};

/** How often a model, with its own template, calls the right one of five tools and then answers from the result. */
export async function toolUse({ model, runs }: Plan): Promise<string> {
  const engine = await loadEngine(model);
  const rows: string[][] = [];
  for (const [set, described] of Object.entries({ Tuned: TUNED_TOOLS, Fresh: FRESH_TOOLS })) {
    const sampled = await repeated(runs, (run) => score(engine, described, undefined, 100 * run));
    for (const [label, scores] of [
      ["temperature 0", [await score(engine, described, 0, 0)]],
      ["default sampling", sampled],
    ] as const) {
      rows.push([
        `${set}, ${label}`,
        scores.map(({ called }) => called).join(", "),
        scores.map(({ answered }) => answered).join(", "),
      ]);
    }
  }
  await engine.dispose();
  return table(["Of 20 requests, in each run", "Called the right tool", "And answered from its result"], rows);
}

async function score(
  engine: LocalEngine,
  described: Described[],
  temperature: number | undefined,
  firstSeed: number,
): Promise<{ called: number; answered: number }> {
  const tools = described.map(([name, description, properties, result]) => {
    const parameters = { type: "object", properties, required: Object.keys(properties) };
    return tool({ name, description, parameters, handler: () => result });
  });
  let [called, answered, seed] = [0, 0, firstSeed];
  for (const [name, , , , fact] of described) {
    for (const request of REQUESTS[name]!) {
      const chat = new Conversation(engine, { tools });
      const { message } = await chat.send(request, { temperature, seed: ++seed, maxTokens: 120, maxSteps: 2 });
      const isRight = chat.messages[1]?.toolCalls?.[0]?.name === name;
      called += Number(isRight);
      answered += Number(isRight && message.content.includes(fact));
    }
  }
  return { called, answered };
}
