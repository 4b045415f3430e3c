import { createHash } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { onTestFinished, vi } from "vitest";
import { temporaryFolder } from "./engines";

export const COMMIT = "c".repeat(40);

/** Serves one repository, me/model, on loopback, and points kvchat at it with an empty cache. */
export async function serveHub(files, { damage = false } = {}) {
  const requests = [];
  const server = createServer((request, response) => {
    const { pathname } = new URL(request.url, "http://hub");
    requests.push(pathname);
    const json = (value) => response.setHeader("content-type", "application/json").end(JSON.stringify(value));
    const file = files[decodeURIComponent(pathname).replace(`/me/model/resolve/${COMMIT}/`, "")];
    if (pathname.startsWith("/api/models/me/model/revision")) return json({ sha: COMMIT, id: "me/model" });
    if (file !== undefined) return response.end(damage ? Buffer.from(file).fill(1, 0, 1) : file);
    if (!pathname.startsWith("/api/models/me/model/tree")) return response.writeHead(404).end();
    const oid = (bytes) => createHash("sha256").update(bytes).digest("hex");
    json(
      Object.entries(files).map(([path, bytes]) => ({
        type: "file",
        path,
        size: Buffer.byteLength(bytes),
        lfs: { oid: oid(bytes) },
      })),
    );
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const cache = temporaryFolder();
  vi.stubEnv("HF_ENDPOINT", `http://127.0.0.1:${server.address().port}`);
  vi.stubEnv("HF_HUB_CACHE", cache);
  const stop = () => server.close().closeAllConnections();
  onTestFinished(() => {
    vi.unstubAllEnvs();
    stop();
  });
  return { requests, cache, stop };
}
