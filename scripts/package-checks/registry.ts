import { createHash } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { capture } from "../shell";

/** An npm registry on loopback. kvchat's packages are the tarballs in `folder`; all others come from `upstream`. */
export async function serveRegistry(folder: string, upstream: string): Promise<{ url: string; server: Server }> {
  const server = createServer();
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const answers = new Map<string, Buffer | string>();
  for (const file of readdirSync(folder).filter((name) => name.endsWith(".tgz"))) {
    const bytes = readFileSync(join(folder, file));
    const manifest = JSON.parse(capture("tar", ["-xzOf", file, "package/package.json"], folder));
    const { name, version } = manifest;
    const [path, hash] = [`/${name}/-/${file}`, (kind: string) => createHash(kind).update(bytes).digest()];
    const dist = {
      tarball: url + path,
      shasum: hash("sha1").toString("hex"),
      integrity: `sha512-${hash("sha512").toString("base64")}`,
    };
    // Some package managers pass over a version that is only minutes old.
    const time = { [version]: new Date(0).toISOString() };
    answers.set(path, bytes);
    answers.set(
      `/${name}`,
      JSON.stringify({ name, "dist-tags": { latest: version }, time, versions: { [version]: { ...manifest, dist } } }),
    );
  }
  server.on("request", async ({ url: path = "" }, response) => {
    if (answers.has(path)) return void response.end(answers.get(path));
    const answer = path.startsWith("/kvchat")
      ? undefined
      : await fetch(upstream + path.slice(1)).catch(() => undefined);
    response.writeHead(answer?.status ?? 404).end(answer && Buffer.from(await answer.arrayBuffer()));
  });
  return { url, server };
}
