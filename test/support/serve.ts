import OpenAI from "openai";
import { onTestFinished } from "vitest";
import { memoryStore } from "../../src";
import { startServer } from "../../src/server/server";
import { scriptedModel } from "./scripted-model";

export const model = "tiny";

export async function serve(engineOptions = {}, apiKeys = [], more = {}) {
  const scripted = await scriptedModel(engineOptions);
  const server = await startServer(scripted.engine, {
    host: "127.0.0.1",
    port: 0,
    apiKeys,
    modelName: model,
    store: memoryStore(),
    ...more,
  });
  onTestFinished(() => server.drain());
  const clientFor = (apiKey) => new OpenAI({ baseURL: `${server.url}/v1`, apiKey, maxRetries: 0 });
  return { ...scripted, url: server.url, client: clientFor("none"), clientFor };
}
