import { createHash } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { onTestFinished, vi } from "vitest";
import { temporaryFolder } from "./engines";

export const COMMIT = "c".repeat(40);
const PAGE = 2;

export const idOf = (bytes) => createHash("sha256").update(bytes).digest("hex");

export async function listen(server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

/**
 * Serves one repository, me/model, on loopback, and points kvchat at it with an empty cache and no token.
 * `hub.send` answers for a file's bytes, and may be replaced, as may `hub.commit`.
 */
export async function serveHub(files) {
  const hub = { requests: [], commit: COMMIT, cache: temporaryFolder(), send: sendRange };
  const server = createServer((request, response) => {
    const { pathname, searchParams } = new URL(request.url, "http://hub");
    hub.requests.push({ pathname, ...request.headers });
    const json = (value) => response.setHeader("content-type", "application/json").end(JSON.stringify(value));
    const file = files[decodeURIComponent(pathname).replace(`/me/model/resolve/${hub.commit}/`, "")];
    if (pathname.startsWith("/api/models/me/model/revision")) return json({ sha: hub.commit, id: "me/model" });
    if (file !== undefined) return hub.send(Buffer.from(file), request, response);
    if (!pathname.startsWith("/api/models/me/model/tree")) return response.writeHead(404).end();
    const [entries, from] = [Object.entries(files), Number(searchParams.get("cursor"))];
    if (from + PAGE < entries.length) response.setHeader("link", `<${pathname}?cursor=${from + PAGE}>; rel="next"`);
    json(
      entries
        .slice(from, from + PAGE)
        .map(([path, bytes]) => ({ type: "file", path, size: Buffer.byteLength(bytes), lfs: { oid: idOf(bytes) } })),
    );
  });
  const url = await listen(server);
  const variables = { HF_ENDPOINT: url, HF_HUB_CACHE: hub.cache, HF_HOME: temporaryFolder(), HF_TOKEN: "" };
  for (const [name, value] of Object.entries({ ...variables, no_proxy: "127.0.0.1" })) vi.stubEnv(name, value);
  onTestFinished(() => vi.unstubAllEnvs());
  return Object.assign(hub, { url, stop: () => server.close().closeAllConnections() });
}

/** With `limit`, it sends at most that many bytes and then calls `cut`. */
export function sendRange(bytes, request, response, limit = Infinity, cut = () => response.destroy()) {
  const start = Number(/^bytes=(\d+)-$/.exec(request.headers.range ?? "")?.[1] ?? 0);
  const range = { "content-range": `bytes ${start}-${bytes.length - 1}/${bytes.length}` };
  response.writeHead(start > 0 ? 206 : 200, { "content-length": bytes.length - start, ...(start > 0 && range) });
  if (start + limit >= bytes.length) response.end(bytes.subarray(start));
  else response.write(bytes.subarray(start, start + limit), () => setTimeout(cut, 50));
}
