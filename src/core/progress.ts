export interface Progress {
  stage: "download" | "convert" | "load";
  /** From 0 to 1, within the stage. */
  fraction: number;
}

export interface ResolveOptions {
  onProgress(progress: Progress): void;
  signal?: AbortSignal | undefined;
}
