import { readFileSync } from "node:fs";
import { expect, onTestFinished, test } from "vitest";
import { Conversation, tool } from "../../src";
import { factsOf, readImage } from "../../src/core/images";
import { Context, Model } from "../../src/llama";
import { Projector } from "../../src/llama/projector";
import progressive from "../fixtures/progressive-jpeg.json";
import { failsWith, maxDifference, openEngine, short, temporaryFolder, tinyEngine } from "../support/engines";
import { serveHub } from "../support/hub";
import { asking, noise, randomProjector, redDisc, visionEngine, visionModel } from "../support/pictures";
import { png } from "../support/png";
import { randomModel } from "../support/random-model";
import { REAL_VISION_MODEL } from "../support/real-model";
import { CALL, scriptedModel } from "../support/scripted-model";
import { storeKinds } from "../support/stores";

/** Returns a function that gives the embeddings of an image's first tile. */
async function embedder() {
  const model = await Model.load(await randomModel(visionModel("gemma3")));
  const context = await Context.create(model, { threads: 1 });
  const projector = await Projector.load(await randomProjector("gemma3"), context, false);
  onTestFinished(async () => {
    for (const part of [projector, context, model]) await part.dispose();
  });
  return async (data) => {
    const image = readImage({ data }, "the image");
    const chunks = projector.layOut(image);
    const chunk = chunks.findIndex(({ tokens }) => tokens.length === 0);
    return projector.encode(await projector.open(image), { image, chunk, floats: chunks[chunk].floats });
  };
}

const [RED, GREEN, BLUE, YELLOW] = [
  [220, 30, 30],
  [30, 200, 30],
  [30, 30, 220],
  [240, 240, 40],
];
/** The corners, in reading order, as a viewer shows the JPEG for each EXIF orientation. */
const CORNERS = [
  [RED, GREEN, BLUE, YELLOW],
  [GREEN, RED, YELLOW, BLUE],
  [YELLOW, BLUE, GREEN, RED],
  [BLUE, YELLOW, RED, GREEN],
  [RED, BLUE, GREEN, YELLOW],
  [BLUE, RED, YELLOW, GREEN],
  [YELLOW, GREEN, BLUE, RED],
  [GREEN, YELLOW, RED, BLUE],
];

test("a progressive JPEG is turned as its EXIF says", async () => {
  const [embed, jpeg] = [await embedder(), Buffer.from(progressive.base64, "base64")];
  const upright = [];
  for (const [index, corners] of CORNERS.entries()) {
    const [width, height] = index < 4 ? [64, 32] : [32, 64];
    upright.push(
      await embed(png(width, height, (x, y) => corners[Number(2 * x >= width) + 2 * Number(2 * y >= height)])),
    );
  }
  for (const index of CORNERS.keys()) {
    const exif = Buffer.from(
      `ffe100224578696600004d4d002a000000080001011200030000000100${`0${index + 1}`}000000000000`,
      "hex",
    );
    const seen = await embed(Buffer.concat([jpeg.subarray(0, 2), exif, jpeg.subarray(2)]));
    const distances = upright.map((each) => maxDifference(each, seen));
    expect(distances.indexOf(Math.min(...distances))).toBe(index);
  }
});

test("a JPEG may have fill bytes, and its EXIF directory anywhere", () => {
  const jpeg = Buffer.from(progressive.base64, "base64");
  const exif = "ffe1002645786966000049492a000c000000" + "00000000" + "010012010300010000000600000000000000";
  const data = Buffer.concat([jpeg.subarray(0, 2), Buffer.from(`${exif}ff`, "hex"), jpeg.subarray(2)]);
  expect(factsOf(readImage({ data }, "it"))).toMatchObject({ width: 32, height: 64, orientation: 6 });
  expect(() => readImage({ data: Buffer.concat([jpeg.subarray(0, 4), Buffer.alloc(2 ** 24)]) }, "it")).toThrow(
    /damaged/,
  );
});

test("an image that cannot be used never enters the history", async () => {
  for (const [engine, data] of [
    [await visionEngine(), noise(1).subarray(0, 200)],
    [await tinyEngine(), noise(1)],
  ]) {
    const chat = new Conversation(engine);
    await expect(chat.append({ role: "user", content: "", parts: asking(data) })).rejects.toThrow(/damaged|only text/);
    await expect(chat.append({ role: "user", content: "Lost", parts: asking(data) })).rejects.toThrow(/no text but/);
    const reply = chat.send(asking(data));
    reply.abort();
    await reply.catch(() => {});
    expect(chat.messages).toEqual([]);
  }
});

test("a tool may return an image, and the model is told if that is damaged", async () => {
  const { engine, say } = await scriptedModel({ projector: await randomProjector("gemma3") });
  const resultOf = async (result) => {
    const chat = new Conversation(engine, {
      tools: [tool({ name: "weather", parameters: { type: "object" }, handler: () => result })],
    });
    say(CALL, "Cold");
    await chat.send("Weather?");
    return chat.messages[2];
  };
  expect(await resultOf(asking(noise(1), "Map"))).toMatchObject({
    content: "Map",
    parts: [{ type: "image" }, {}],
    tokens: expect.toSatisfy((count) => count > 16),
  });
  expect((await resultOf(asking(noise(1).subarray(0, 200)))).content).toMatch(/^Error: .*damaged/);
});

test("what is transparent is white", async () => {
  const embed = await embedder();
  const on = (background) => embed(png(32, 32, (x) => (x < 9 ? [0, 0, 0] : background)));
  expect(await on([0, 0, 0, 0])).toEqual(await on([255, 255, 255]));
});

const sized = (width, height) => {
  const file = noise(1);
  file.writeUInt32BE(width, 16);
  file.writeUInt32BE(height, 20);
  return file;
};
const WEBP = Buffer.from("524946461a000000574542505650384c0d0000002f00000010071011118888fe0700", "hex");

test.each([
  ["a WebP", asking(WEBP), "UNSUPPORTED", /format WEBP/],
  ["text", asking(Buffer.from("no image")), "INVALID_ARGUMENT", /not an image/],
  ["half a file", asking(noise(1).subarray(0, 200)), "INVALID_ARGUMENT", /damaged/],
  ["an address", asking("http://127.0.0.1:1/a.png"), "INVALID_ARGUMENT", /no address is fetched/],
  ["a path", asking(__filename), "INVALID_ARGUMENT", /no path read/],
  ["too many pixels", asking(sized(20_000, 20_000)), "INVALID_ARGUMENT", /pixels.*20000x20000/],
  ["no pixels", asking(sized(0, 0)), "INVALID_ARGUMENT", /pixels/],
  ["a thin line", asking(sized(5000, 1)), "INVALID_ARGUMENT", /200 to 1/],
  ["too many bytes", asking(Buffer.alloc(25 * 2 ** 20)), "INVALID_ARGUMENT", /bytes/],
  ["too many images", Array(65).fill({ type: "image", data: "" }), "INVALID_ARGUMENT", /at most 64 images/],
  [
    "more than the window",
    Array(40)
      .fill(asking(noise(1)))
      .flat(),
    "CONTEXT_OVERFLOW",
    /tokens/,
  ],
])("%s is refused, and the chat goes on", async (_name, content, code, message) => {
  const chat = new Conversation(await visionEngine());
  await expect(chat.send(content, short)).rejects.toEqual(failsWith(code, message));
  await chat.send(asking(noise(1)), short);
  expect(chat.messages).toHaveLength(2);
});

test("a text model takes text parts, and says what it lacks for an image", async () => {
  const chat = new Conversation(await tinyEngine());
  await chat.send(
    [
      { type: "text", text: "a" },
      { type: "text", text: "b" },
    ],
    short,
  );
  expect([chat.messages[0].content, chat.messages[0].parts]).toEqual(["a\nb", undefined]);
  await expect(chat.send(asking(noise(1)))).rejects.toEqual(failsWith("UNSUPPORTED", /only text.*projector/));
  await expect(tinyEngine({ projector: await randomModel() })).rejects.toEqual(
    failsWith("INVALID_MODEL", /not an image projector/),
  );
});

test.each(storeKinds.filter(({ available }) => available))(
  "the $name store keeps an image once, until it is erased",
  async (kind) => {
    const [engine, store] = [await visionEngine(), await kind.open({}, temporaryFolder(), onTestFinished)];
    const copies = async () =>
      JSON.stringify(await store.read({ id: "a" })).split(noise(1).toString("base64")).length - 1;
    const chat = await Conversation.create(engine, { store, id: "a" });
    await chat.send(asking(noise(1)), short);
    const first = chat.messages[0].id;
    await chat.edit(first, "Who is it?", short);
    expect(await copies()).toBe(1);
    expect((await Conversation.open(engine, { store, id: "a" })).toJSON()).toEqual(chat.toJSON());
    await chat.erase(first);
    expect([await copies(), (await Conversation.open(engine, { store, id: "a" })).messages]).toEqual([
      1,
      chat.messages,
    ]);
    await chat.erase(chat.messages[0].id);
    expect(await copies()).toBe(0);
  },
);

test("a GGUF repository's projector is found unasked, and offline from then on", async () => {
  const [model, projector] = [await randomModel(visionModel("gemma3")), await randomProjector("gemma3")];
  const files = {
    "m-Q8_0.gguf": readFileSync(model),
    "mmproj-BF16.gguf": "no",
    "mmproj-F16.gguf": readFileSync(projector),
  };
  const { stop } = await serveHub(files);
  await openEngine("hf:me/model", { threads: 1, projector: false });
  await openEngine("hf:me/model", { threads: 1 });
  stop();
  const engine = await openEngine("hf:me/model", { threads: 1 });
  expect((await new Conversation(engine).send(asking(noise(1)), short)).usage.generatedTokens).toBe(6);
  expect((await openEngine("hf:me/model", { threads: 1, projector: false })).takesImages).toBe(false);
});

test("SmolVLM sees a picture, and a follow-up evaluates only its own tokens", { timeout: 300_000 }, async () => {
  const chat = new Conversation(await openEngine(REAL_VISION_MODEL));
  const greedy = { temperature: 0, maxTokens: 20 };
  const first = await chat.send(asking(redDisc(640, 150), "What colour is the circle?"), greedy);
  expect(first.text).toMatch(/red/i);
  const { text, usage } = await chat.send("What colour is the background?", greedy);
  expect(text).toMatch(/white/i);
  expect(usage.cachedTokens).toBeGreaterThanOrEqual(first.usage.promptTokens);
  expect(usage.evaluatedTokens).toBeLessThan(20);
});
