import { createHash } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import ownManifest from "../../package.json";
import { capture } from "../shell";
import { GPU_PACKAGES, TARGETS } from "../targets";

/** An npm registry on loopback. kvchat's packages are the tarballs in `folder`; all others come from `upstream`. */
export async function serveRegistry(folder: string, upstream: string): Promise<{ url: string; server: Server }> {
  const server = createServer();
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const answers = new Map<string, Buffer | string>();
  const publish = (manifest: { name: string; version: string }, bytes: Buffer): void => {
    const { name, version } = manifest;
    const path = `/${name}/-/${name}-${version}.tgz`;
    const hash = (kind: string, encoding: "hex" | "base64"): string => createHash(kind).update(bytes).digest(encoding);
    const dist = { tarball: url + path, shasum: hash("sha1", "hex"), integrity: `sha512-${hash("sha512", "base64")}` };
    // Some package managers pass over a version that is only minutes old.
    const time = { [version]: new Date(0).toISOString() };
    const versions = { [version]: { ...manifest, dist } };
    answers
      .set(path, bytes)
      .set(`/${name}`, JSON.stringify({ name, "dist-tags": { latest: version }, time, versions }));
  };
  // Yarn and Deno look up every package that kvchat names, even those for other platforms, which are not here.
  for (const name of [...TARGETS, ...GPU_PACKAGES]) {
    const absent = { name: `kvchat-${name}`, version: ownManifest.version, os: ["aix"] };
    publish(absent, Buffer.alloc(0));
  }
  for (const file of readdirSync(folder).filter((name) => name.endsWith(".tgz")))
    publish(
      JSON.parse(capture("tar", ["-xzOf", file, "package/package.json"], folder)),
      readFileSync(join(folder, file)),
    );
  server.on("request", async ({ url: path = "" }, response) => {
    if (answers.has(path)) return void response.end(answers.get(path));
    const answer = path.startsWith("/kvchat")
      ? undefined
      : await fetch(upstream + path.slice(1)).catch(() => undefined);
    response.writeHead(answer?.status ?? 404).end(answer && Buffer.from(await answer.arrayBuffer()));
  });
  return { url, server };
}
