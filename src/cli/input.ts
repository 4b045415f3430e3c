import { createInterface, type Interface, type Key } from "node:readline";

export interface InputListeners {
  /** The unsent text has changed. */
  onDraft(text: string): void;
  /** Ctrl-C. Returns whether there was something to stop. */
  onInterrupt(): boolean;
}

const BRACKETED_PASTE = { on: "\x1b[?2004h", off: "\x1b[?2004l" };

/** Messages from the keyboard, where a paste of many lines is one message, or from a pipe, one a line. */
export class Input {
  readonly interactive: boolean = Boolean(process.stdin.isTTY && process.stderr.isTTY);
  readonly #lines: Interface;
  readonly #typed: AsyncIterator<string>;
  /** For each line not yet read, whether a paste ended it. */
  readonly #pasted: boolean[] = [];
  #unsent: string[] = [];
  #pasting = false;
  #prompting = false;
  #closed = false;

  constructor({ onDraft, onInterrupt }: InputListeners) {
    const terminal = this.interactive;
    const output = terminal ? process.stderr : undefined;
    this.#lines = createInterface({ input: process.stdin, output, terminal, crlfDelay: Infinity });
    this.#typed = this.#lines[Symbol.asyncIterator]();
    this.#lines.on("line", () => this.#pasted.push(this.#pasting));
    this.#lines.on("close", () => {
      this.#closed = true;
    });
    if (!terminal) {
      process.on("SIGINT", () => onInterrupt() || process.exit(130));
      return;
    }
    process.stderr.write(BRACKETED_PASTE.on);
    process.once("exit", () => process.stderr.write(BRACKETED_PASTE.off));
    this.#lines.on("SIGINT", () => onInterrupt() || this.#discardOrClose());
    process.stdin.on("keypress", (_text, { name }: Key) => {
      if (name === "paste-start" || name === "paste-end") this.#pasting = name === "paste-start";
      const isEdit = this.#prompting && !this.#pasting && name !== "return" && name !== "enter";
      if (isEdit) onDraft([...this.#unsent, this.#lines.line].join("\n"));
    });
  }

  /** The next message that is not blank; undefined at the end of input. */
  async read(): Promise<string | undefined> {
    for (;;) {
      if (this.interactive && !this.#closed && this.#pasted.length === 0) {
        this.#lines.setPrompt(this.#unsent.length > 0 ? "" : "> ");
        this.#lines.prompt(true);
      }
      this.#prompting = true;
      const { value, done } = await this.#typed.next();
      this.#prompting = false;
      if (done) return undefined;
      this.#unsent.push(value);
      if (this.#pasted.shift()) continue;
      const message = this.#unsent.splice(0).join("\n").trim();
      if (message !== "") return message;
    }
  }

  close(): void {
    this.#lines.close();
  }

  #discardOrClose(): void {
    if (this.#lines.line === "" && this.#unsent.length === 0) {
      this.close();
      return;
    }
    this.#unsent = [];
    this.#lines.write(null, { ctrl: true, name: "e" });
    this.#lines.write(null, { ctrl: true, name: "u" });
    this.#lines.write("\n");
  }
}
