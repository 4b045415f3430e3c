import type { Samples } from "./compare";
import { median, rounded } from "./statistics";

interface Group {
  scenario: string;
  figure: string;
  title: string;
  unit: "ms" | "s" | "tokens/s";
}

const GROUPS: Group[] = [
  { scenario: "warm", figure: "TTFT, ms", title: "Next turn of a 2,000-token chat: time to first token", unit: "ms" },
  { scenario: "warm", figure: "cold, s", title: "Its first turn: time to first token", unit: "s" },
  { scenario: "warm", figure: "decode, tokens/s", title: "Generating in that chat", unit: "tokens/s" },
  { scenario: "concurrent", figure: "tokens/s in all", title: "Four chats at once", unit: "tokens/s" },
];
const GROUP_HEIGHT = 117;

function barsOf({ figure, unit }: Group, samples: Samples): [label: string, value: number][] {
  const valueFor = (name: string): number => median(samples[name]![figure]!);
  const isSpeed = unit === "tokens/s";
  const tuned = Object.keys(samples).filter((name) => name.startsWith("llama-server"));
  return [
    // Random weights repeat themselves, which would flatter speculation.
    ["kvchat", valueFor(isSpeed ? "kvchat, no speculation" : "kvchat")],
    ["node-llama-cpp", valueFor("node-llama-cpp")],
    ["llama-server", valueFor("llama-server")],
    ["llama-server, best flags", (isSpeed ? Math.max : Math.min)(...tuned.map(valueFor))],
  ];
}

/** The README's chart as SVG, or undefined while one of its scenarios has no samples. */
export function drawChart(heading: string, samplesOf: (scenario: string) => Samples | undefined): string | undefined {
  if (GROUPS.some(({ scenario }) => !samplesOf(scenario))) return undefined;
  const shapes = GROUPS.flatMap((group, index) => {
    const top = 58 + index * GROUP_HEIGHT;
    const bars = barsOf(group, samplesOf(group.scenario)!);
    const longest = Math.max(...bars.map(([, value]) => value));
    const better = group.unit === "tokens/s" ? "longer" : "shorter";
    return [
      `<text x="16" y="${top}"><tspan font-weight="bold">${group.title}</tspan> (${better} is better)</text>`,
      ...bars.flatMap(([label, value], row) => {
        const [y, width] = [top + 10 + row * 21, Math.round((360 * value) / longest)];
        return [
          `<text x="174" y="${y + 12}" text-anchor="end">${label}</text>`,
          `<rect x="182" y="${y}" width="${width}" height="15" fill="${row === 0 ? "#0969da" : "#8c959f"}"/>`,
          `<text x="${188 + width}" y="${y + 12}">${rounded(value)} ${group.unit}</text>`,
        ];
      }),
    ];
  });
  const size = `width="660" height="${48 + GROUPS.length * GROUP_HEIGHT}"`;
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" ${size} font-family="sans-serif" font-size="13" fill="#1f2328">`,
    `<rect ${size} rx="6" fill="#fff"/>`,
    `<text x="16" y="26" font-size="15">${heading}</text>`,
    ...shapes,
    "</svg>\n",
  ].join("\n");
}
