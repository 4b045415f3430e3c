import { setTimeout } from "node:timers/promises";
import { EnvHttpProxyAgent, fetch, type Response } from "undici";
import { KvchatError, throwIfAborted } from "../../core/errors";
import type { HubFile } from "./cache";
import { accessToken, hubUrl, isOffline, timeoutMs } from "./environment";

/** These come from the server and become paths. */
const HEX_ID = /^[0-9a-f]{40,64}$/;
const ESCAPING_PATH = /(^|\/)\.\.(\/|$)|^\/|[\\:]/;
/** The pause doubles with each failure in a row. */
const FIRST_PAUSE_MS = 250;
const LISTING_ATTEMPTS = 3;

type TreeEntry = { type: string; path: string; size: number; oid?: string; lfs?: { oid: string } };

/** Asking again would not help. */
export class Refusal extends Error {}

/** The requests for one repository. They go through HTTPS_PROXY, unless NO_PROXY says otherwise. */
export class HubClient implements AsyncDisposable {
  readonly #agent = new EnvHttpProxyAgent({ headersTimeout: timeoutMs(), bodyTimeout: timeoutMs() });

  constructor(
    private readonly repo: string,
    private readonly signal: AbortSignal | undefined,
  ) {}

  /** The files at the head of `main`. */
  list(): Promise<{ commit: string; files: HubFile[] }> {
    const api = `${hubUrl()}/api/models/${this.repo}`;
    return this.retrying(LISTING_ATTEMPTS, async () => {
      const { sha: commit = "" } = (await (await this.#get(`${api}/revision/main`)).json()) as { sha?: string };
      if (!HEX_ID.test(commit)) throw new Refusal("the hub gave no commit id");
      const files: HubFile[] = [];
      for (let page: string | undefined = `${api}/tree/${commit}?recursive=true`; page; ) {
        const response = await this.#get(page);
        for (const { type, path, size, oid, lfs } of (await response.json()) as TreeEntry[]) {
          const id = lfs?.oid ?? oid ?? "";
          if (type === "file" && HEX_ID.test(id) && !ESCAPING_PATH.test(path)) files.push({ path, size, id });
        }
        // Only the query is taken, since a mirror may pass on the hub's own address.
        const next = /<[^>?]*(\?[^>]*)>;\s*rel="next"/.exec(response.headers.get("link") ?? "")?.[1];
        page = next && `${api}/tree/${commit}${next}`;
      }
      return { commit, files };
    });
  }

  /** A file's bytes from `start` on, which is 0 if the server does not heed `from`. */
  async read(
    commit: string,
    path: string,
    from: number,
  ): Promise<{ start: number; chunks: AsyncIterable<Uint8Array> }> {
    const url = `${hubUrl()}/${this.repo}/resolve/${commit}/${path.split("/").map(encodeURIComponent).join("/")}`;
    const { status, headers, body } = await this.#get(url, from > 0 ? { range: `bytes=${from}-` } : {});
    const start = status === 206 ? Number(/^bytes (\d+)-/.exec(headers.get("content-range") ?? "")?.[1]) : 0;
    if (!body || !(start <= from)) throw new Refusal(`the hub sent the wrong part of ${path}`);
    return { start, chunks: body };
  }

  /** Gives up after `attempts` failures in a row. `work` calls `gotFurther` to start that count afresh. */
  async retrying<T>(attempts: number, work: (gotFurther: () => void) => Promise<T>): Promise<T> {
    let failures = 0;
    for (;;) {
      try {
        if (isOffline()) throw new Refusal("HF_HUB_OFFLINE is set");
        return await work(() => {
          failures = 0;
        });
      } catch (error) {
        throwIfAborted(this.signal, "The download");
        if (error instanceof KvchatError) throw error;
        // Only the file system's errors have a path.
        const isFinal = error instanceof Refusal || "path" in (error as Error) || ++failures >= attempts;
        if (isFinal) throw this.#failure(error as Error);
        await setTimeout(FIRST_PAUSE_MS * 2 ** (failures - 1), undefined, { signal: this.signal }).catch(() => {});
      }
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#agent.destroy();
  }

  async #get(url: string, more: Record<string, string> = {}): Promise<Response> {
    const token = await accessToken();
    const headers = { ...more, ...(token && { authorization: `Bearer ${token}` }) };
    const response = await fetch(url, { headers, dispatcher: this.#agent, signal: this.signal });
    if (response.ok) return response;
    await response.body?.cancel();
    const { status } = response;
    if ([401, 403, 404].includes(status)) throw this.#denial(status, url.includes("/resolve/"), token !== undefined);
    const reason = `the hub answered ${status} ${response.statusText}`;
    throw status >= 500 || status === 408 || status === 429 ? new Error(reason) : new Refusal(reason);
  }

  /** A gated repository lists its files to anyone, and then refuses them. */
  #denial(status: number, isListed: boolean, hasToken: boolean): KvchatError {
    const logIn = hasToken ? "check that your token may read it" : 'set HF_TOKEN, or run "hf auth login"';
    const message =
      isListed && status !== 404
        ? `${this.repo} is gated (${status}). Accept its terms at ${hubUrl()}/${this.repo}, and ${logIn}`
        : `Hugging Face has no ${this.repo} for you (${status}). Check the name; for a private model, ${logIn}`;
    return new KvchatError("NOT_FOUND", message);
  }

  #failure(cause: Error): KvchatError {
    const deepest = (error: Error): Error => (error.cause instanceof Error ? deepest(error.cause) : error);
    const { message, code } = deepest(cause) as NodeJS.ErrnoException;
    const reason = message || code;
    return new KvchatError("DOWNLOAD_FAILED", `${this.repo} is not cached and cannot be downloaded: ${reason}`, {
      cause,
    });
  }
}
