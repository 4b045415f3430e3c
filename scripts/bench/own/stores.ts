import { Conversation } from "kvchat";
import { scriptedEngine } from "kvchat/testing";
import { storeKinds } from "../../../test/support/stores";
import { median, repeated, rounded, table, timed } from "../statistics";
import { history, observe, scratchFolder } from "./probes";

const LENGTHS = [10, 1000, 10_000];

/** Each history is written a turn at a time, as in real use. */
export async function stores(): Promise<string> {
  const engine = scriptedEngine([]);
  const rows: string[][] = [];
  for (const { name, open } of storeKinds.filter(({ available }) => available)) {
    const closers: (() => unknown)[] = [];
    const location = { store: await open({}, scratchFolder(), (close) => closers.push(close)), id: "chat" };
    const chat = await Conversation.create(engine, location);
    const messages = history(LENGTHS.at(-1)!);
    const times: number[] = [];
    const cells = await repeated(LENGTHS.length, async (index) => {
      while (2 * times.length < LENGTHS[index]!)
        times.push(await timed(() => chat.append(messages.slice(2 * times.length, 2 * times.length + 2))));
      const openings = await repeated(5, () => observe(() => Conversation.open(engine, location)));
      return [
        median(times.slice(-50)),
        median(openings.map(({ ms }) => ms)),
        median(openings.map(({ stallMs }) => stallMs)),
      ]
        .map(rounded)
        .join(" / ");
    });
    rows.push([name, ...cells]);
    for (const close of closers) await close();
  }
  return table(
    ["Write a turn / open / longest stall in opening, ms", ...LENGTHS.map((length) => `${rounded(length)} messages`)],
    rows,
  );
}
