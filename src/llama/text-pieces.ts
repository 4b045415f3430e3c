const MAX_WORD = 1024;
const PIECE_LENGTH = 32_768;
const LOW_SURROGATE_FIRST = /^[\uDC00-\uDFFF]/;

/**
 * Cuts text into pieces that llama.cpp can tokenize safely and briefly. Its regular expressions recurse
 * once a character within a word, so an endless word would overflow the stack; it is cut every
 * MAX_WORD characters. Other long text is cut before a space, where tokenizers cut anyway.
 */
export function splitForTokenizer(text: string): string[] {
  const pieces: string[] = [];
  let start = 0;
  for (let at = MAX_WORD; at + MAX_WORD <= text.length; at += MAX_WORD) {
    const ahead = text.slice(at, at + MAX_WORD);
    let cut = -1;
    if (!/\s/.test(ahead) || !/\S/.test(ahead)) {
      // Before punctuation if there is any, which keeps special tokens' spellings whole.
      cut = Math.max(ahead.search(/[<[，。]/), LOW_SURROGATE_FIRST.test(ahead) ? 1 : 0);
    } else if (at - start >= PIECE_LENGTH) {
      cut = ahead.search(/(?<=[a-z]) [a-z]/);
    }
    if (cut < 0) continue;
    pieces.push(text.slice(start, at + cut));
    start = at + cut;
  }
  return [...pieces, text.slice(start)];
}
