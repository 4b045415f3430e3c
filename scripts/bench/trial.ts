// One phase of one scenario for one contender, in a process of its own. Prints its figures as JSON.
import { contenders } from "./contenders/all";
import { scenarios } from "./scenarios";

async function main(): Promise<void> {
  const { scenario, name, phase, setup } = JSON.parse(process.argv[2]!);
  const contender = await contenders[name]!(setup);
  const figures = await scenarios[scenario]!.phases[phase]!(contender, name);
  await contender.stop();
  console.log(JSON.stringify(figures));
  process.exit(0);
}

void main();
