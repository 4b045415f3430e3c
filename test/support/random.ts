/** A seeded generator of numbers from 0 up to 1 (xorshift). */
export function seeded(seed: number): () => number {
  let state = Math.imul(seed + 1, 0x9e3779b1) || 1;
  return () => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) / 2 ** 32;
  };
}

const WORDS =
  `the of and to in that was for with his they at one have this from had word but what some can out other were
  all there when your said each she which their time will way about many then them write would like these long make
  thing see him two has look more day could come did number sound most people over know water than call first who may
  down side been now find any new work part take get place made live where after back little only round man year came
  show every good give our under name very through just form great think say help low line turn cause much mean before
  move right boy old too same tell does set three want air well also play small end put home read hand port large`.split(
    /\s+/,
  );

/** Common words in a seeded order. */
export function words(count: number, seed: number): string {
  const random = seeded(seed);
  return Array.from({ length: count }, () => WORDS[Math.floor(random() * WORDS.length)]).join(" ");
}
